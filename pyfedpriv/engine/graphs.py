"""Replaying steps as CUDA graphs, which removes Python and the launches from them."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from .tracing import UnsupportedError

IN_A_GRAPH = " in a CUDA graph"
"""How an engine's name ends if it is replayed."""


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, as torch keeps memory and workspaces apart by stream."""
    return torch.cuda.Stream(device)


def _refuse_waits(step: Callable[[], Any]) -> None:
    """A step that waits for the GPU would break the capture, which torch does not clean up."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        raise UnsupportedError("the model, the loss or an extra term waits for the GPU, or copies to it")


def _replay(graph: torch.cuda.CUDAGraph, result: Any) -> Any:
    graph.replay()
    return result


def captured(device: torch.device, *steps: Callable[[], Any]) -> list[Callable[[], Any]]:
    """Each step as a graph. They share their memory, so they must be replayed in this order.

    A graph reads the very tensors that its step read, and overwrites its last result. The steps first run twice for
    real, so that kernels compile and tables reach the device. The caller undoes what they changed.
    """
    side, pool, replays = _side_stream(device), torch.cuda.graph_pool_handle(), []
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        try:
            with torch.cuda.stream(side):
                for step in steps:
                    step()
                for step in steps:
                    _refuse_waits(step)
        finally:
            side.synchronize()
        for step in steps:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, side):
                result = step()
            replays.append(partial(_replay, graph, result))
    return list(replays)
