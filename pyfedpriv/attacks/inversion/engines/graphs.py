"""Replaying an engine's launches as one CUDA graph, which removes Python from the iteration."""

import warnings
from functools import cache

import torch
from torch import Tensor

from .base import Engine, Evaluation
from .per_prior import UnsupportedError


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, as torch keeps memory and workspaces apart by stream."""
    return torch.cuda.Stream(device)


class Graphed(Engine):
    """An engine as one graph, for the largest batch so far. Priors do not mix, so a smaller batch takes some rows."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.objective)
        self._engine, self.name, self.footprint = engine, f"{engine.name} with CUDA graphs", engine.footprint
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor, Tensor, Evaluation] | None = None

    def __call__(self, images: Tensor, masks: Tensor) -> Evaluation:
        priors = len(images)
        with torch.cuda.device_of(images):
            if self._captured is None or priors > len(self._captured[1]):
                self.release()
                self._captured = self._capture(images.clone(), masks.clone())
            graph, image_slot, mask_slot, result = self._captured
            image_slot[:priors] = images
            mask_slot[:priors] = masks
            graph.replay()
            return Evaluation(*(value[:priors].clone() for value in result))

    def _capture(self, images: Tensor, masks: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor, Evaluation]:
        side, graph = _side_stream(images.device), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        try:
            with torch.cuda.stream(side):
                self._engine(images, masks)  # Kernels compile, and tables reach the device.
                self._refuse_waits(images, masks)
        finally:
            side.synchronize()
        with torch.cuda.graph(graph, stream=side):
            result = self._engine(images, masks)
        return graph, images, masks, result

    def _refuse_waits(self, images: Tensor, masks: Tensor) -> None:
        """Refuse an engine that waits for the GPU. That would break the capture, which torch does not clean up."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._engine(images, masks)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            raise UnsupportedError("the model or the extra term waits for the GPU, or copies to it")

    def release(self) -> None:
        self._captured = None
