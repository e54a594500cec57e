"""Replaying an engine's launches as one CUDA graph, which removes Python from the iteration."""

import torch
from torch import Tensor

from .base import Engine, Step


class Graphed(Engine):
    """One graph for each batch size. A model that asks the host anything cannot be captured, and fails its check."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.objective)
        self._engine, self.name, self.footprint = engine, f"{engine.name} with CUDA graphs", engine.footprint
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor, Step]] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, images: Tensor, masks: Tensor) -> Step:
        with torch.cuda.device_of(images):
            if len(images) not in self._graphs:
                self._graphs[len(images)] = self._capture(images.clone(), masks.clone())
            graph, image_slot, mask_slot, step = self._graphs[len(images)]
            image_slot.copy_(images)
            mask_slot.copy_(masks)
            graph.replay()
            return Step(*(value.clone() for value in step))

    def _capture(self, images: Tensor, masks: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor, Step]:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # Kernels compile and cuDNN picks its algorithms before the capture.
            for _ in range(2):
                self._engine(images, masks)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=side):
            step = self._engine(images, masks)
        return graph, images, masks, step

    def release(self) -> None:
        self._graphs.clear()
        self._pool = torch.cuda.graph_pool_handle()
