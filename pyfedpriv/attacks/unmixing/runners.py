"""Ways to run many simulated clients' batches through the model, and the choice between them.

A GPU takes many batches in one pass. A CPU gives each core a batch, with our kernels. Either is used only if it agrees
with the plain way on this very model, which may mix its batch in ways of its own, or need its own memory layout.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import cycle, groupby, islice, starmap
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.devices import on_device, tensor_float
from ...core.seeds import stream
from ...core.update import State
from .constants import LEAST_KERNEL_BYTES, MOST_DISAGREEMENT, MOST_KERNEL_THREADS, MOST_TOGETHER
from .cpu.gradients import KernelGradients
from .gradients import ImageGradients

Part = tuple[Tensor, Tensor]
"""The images that a client takes one step on, and their labels."""

Runner = Callable[[Iterable[Part]], Iterator[tuple[State, State]]]
"""Gives the result of `ImageGradients` for each part, in order."""


class Trial(NamedTuple):
    """Two images, what the plain way makes of them, and the memory that one needs."""

    part: Part
    gradients: State
    moments: State
    image_bytes: float


@tensor_float(False)  # Its rounding would hide whether another way agrees.
def trial(plain: ImageGradients, device: torch.device) -> Trial:
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.data_ptr()] = 0 if isinstance(tensor, torch.nn.Parameter) else tensor.nbytes
        return tensor.detach()

    images = on_device(stream(0, "probe").random((2, *plain.task.image_shape), "f"), device)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        found = plain(*(part := (images, images[:, :1].round())))
    # Besides what torch saves, the taps keep each layer's input, and the backward pass needs room.
    return Trial(part, *found, 1.5 * sum(saved.values()) / len(images) + 1)


def together(plain: ImageGradients, most: int, parts: Iterable[Part]) -> Iterator[tuple[State, State]]:
    """Up to `most` parts of one size in each pass."""
    for _, alike in groupby(parts, lambda part: len(part[0])):
        while group := list(islice(alike, most)):
            images, labels = (torch.stack(each, 1).flatten(0, 1) for each in zip(*group, strict=True))
            found = plain(images, labels, len(group))
            for own in (slice(client, None, len(group)) for client in range(len(group))):
                gradients, moments = ({name: rows[own] for name, rows in each.items()} for each in found)
                yield gradients, moments


def _take_one_core() -> None:
    torch.get_num_threads()  # A thread's first call sets its count to the process's, so it must come before ours.
    torch.set_num_threads(1)


def on_threads(workers: list[KernelGradients], parts: Iterable[Part]) -> Iterator[tuple[State, State]]:
    """The workers take parts by turns, each on a thread of its own, while the caller's thread draws the next ones."""
    threads, pools = torch.get_num_threads(), [ThreadPoolExecutor(1, initializer=_take_one_core) for _ in workers]
    waiting: deque[Future[tuple[State, State]]] = deque()
    try:
        for part, (worker, pool) in zip(parts, cycle(zip(workers, pools, strict=True))):
            waiting.append(pool.submit(worker, *part))
            if len(waiting) > 2 * len(workers):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for pool in pools:
            pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # Threads that start later would inherit the workers' count.


@tensor_float(False)
def _agrees(runner: Runner, plain: ImageGradients, trial: Trial, company: list[Part]) -> bool:
    expected = {name: trial.gradients[name][:, own] for name, own in (plain.columns or {}).items()}
    try:
        (gradients, moments), *_ = runner([trial.part, *company])
        pairs = [
            [torch.cat([rows[name] for name in right], 1) for rows in (found, right)]
            for found, right in ((gradients, expected), (moments, trial.moments))
            if right
        ]
    except Exception:  # Any model may do anything, and the plain way has run it.
        return False
    return all((found - right).norm() <= MOST_DISAGREEMENT * right.norm() for found, right in pairs)


def for_a_gpu(plain: ImageGradients, trial: Trial, room: int) -> Runner:
    """The trial's images must not notice the company of very different ones."""
    (images, labels), runner = trial.part, partial(together, plain, min(room, MOST_TOGETHER))
    if room > 1 and _agrees(runner, plain, trial, [(3 * images.flip(3) - 4, 1 - labels)]):
        return runner
    return partial(starmap, plain)


def for_a_cpu(plain: ImageGradients, trial: Trial, room: int, budget: float) -> Runner:
    threads = torch.get_num_threads()
    if trial.image_bytes < LEAST_KERNEL_BYTES or threads > MOST_KERNEL_THREADS * room:
        return partial(starmap, plain)
    kernels, random = KernelGradients(plain, budget), torch.get_rng_state()
    if not _agrees(partial(starmap, kernels), plain, trial, []):
        return partial(starmap, plain)
    if min(threads, room) == 1 or not random.equal(torch.get_rng_state()):  # Threads would draw in any order.
        return partial(starmap, kernels)
    return partial(on_threads, [kernels.twin() for _ in range(min(threads, room))])


def fastest(plain: ImageGradients, trial: Trial, batch: int, budget: float) -> Runner:
    """For parts of `batch` images, within `budget` bytes. On a CPU, Winograd's weights may take as much again."""
    room = max(1, int(budget // (batch * trial.image_bytes)))  # For so many parts at once.
    return for_a_gpu(plain, trial, room) if trial.part[0].is_cuda else for_a_cpu(plain, trial, room, budget)
