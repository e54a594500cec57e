"""Where points run: in processes on this machine, or on a Ray cluster."""

import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, Protocol
from urllib.parse import urlsplit

import joblib
import torch

from ..core.devices import choose_device
from ..core.errors import InputError
from ..core.plugins import blaming
from .jobs.base import Input
from .worker import Order, Outcome, carry_out


class Executor(Protocol):
    """Hands orders to workers. A future that raises means that its worker died."""

    def has_room(self) -> bool: ...

    def submit(self, order: Order, shared: bytes | None, inputs: Sequence[Input]) -> Future[Outcome]: ...

    def close(self) -> None: ...


def _follow_parent(lifeline: Any) -> None:
    """End this worker when the driver closes the lifeline, or is killed."""

    def watch() -> None:
        lifeline.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


class Local:
    """Workers on this machine, one for each GPU or `threads` cores. Each has its own pool, so it crashes alone."""

    def __init__(self, device: str, workers: int | None, threads: int) -> None:
        chosen = choose_device(device)
        if chosen.type == "cuda" and chosen.index is None:
            devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        else:
            devices = [str(chosen)] * (max(1, joblib.cpu_count() // threads) if chosen.type == "cpu" else 1)
        self._devices = [devices[index % len(devices)] for index in range(workers or len(devices))]
        self._threads, self._context = threads, multiprocessing.get_context("spawn")
        self._lifeline = self._context.Pipe(duplex=False)
        self._pools: dict[int, ProcessPoolExecutor] = {}
        self._latest: dict[int, Future[Outcome]] = {}

    def _idle(self) -> list[int]:
        return [slot for slot in range(len(self._devices)) if slot not in self._latest or self._latest[slot].done()]

    def has_room(self) -> bool:
        return bool(self._idle())

    def submit(self, order: Order, shared: bytes | None, inputs: Sequence[Input]) -> Future[Outcome]:
        slot, contents = self._idle()[0], [source.content for source in inputs]
        if slot not in self._pools:
            self._pools[slot] = ProcessPoolExecutor(1, self._context, _follow_parent, (self._lifeline[0],))
        try:
            future = self._pools[slot].submit(carry_out, self._devices[slot], self._threads, order, shared, *contents)
        except RuntimeError:  # Its process has died.
            self._pools.pop(slot).shutdown()
            return self.submit(order, shared, inputs)
        self._latest[slot] = future
        return future

    def close(self) -> None:
        if not all(future.done() for future in self._latest.values()):
            self._lifeline[1].close()
        for pool in self._pools.values():
            pool.shutdown()
        for end in self._lifeline:
            end.close()


class Cluster:
    """Workers on a Ray cluster, whose object store carries inputs and results. A point takes a GPU if any exist."""

    def __init__(self, address: str, device: str, workers: int | None, threads: int) -> None:
        if device not in ("auto", "cpu", "cuda"):
            raise InputError("Ray hands out the GPUs, so with --ray the device must be auto, cpu or cuda.")
        with blaming("--ray needs the ray extra: pip install '.[ray]' in pyfedpriv's folder"):
            import ray
        with blaming(f"No Ray cluster answers at {address}. Start one, and give its head node's HOST:PORT"):
            if address != "auto":  # Ray itself would retry for many minutes.
                place = urlsplit(address if "://" in address else f"//{address}")
                socket.create_connection((place.hostname or "", place.port or 0), timeout=10).close()
            ray.init(address, logging_level="ERROR", log_to_driver=False)
        self._ray, self._workers, self._threads = ray, workers, threads
        self._gpus = int(device != "cpu" and ray.cluster_resources().get("GPU", 0) > 0)
        needs = {"CPU": threads, "GPU": int(self._gpus or device == "cuda")}
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if not any(all(node.get(name, 0) >= amount for name, amount in needs.items()) for node in nodes):
            self.close()
            raise InputError(
                f"No node at {address} has {threads} CPU and {needs['GPU']} GPU. Check --threads and --device."
            )
        self._function = ray.remote(num_cpus=threads, num_gpus=self._gpus, max_calls=0, max_retries=2)(carry_out)
        self._stored: dict[str, Any] = {}
        self._running: dict[Future[Outcome], Any] = {}

    def has_room(self) -> bool:
        self._running = {future: reference for future, reference in self._running.items() if not future.done()}
        resources = self._ray.cluster_resources()
        slots = resources.get("GPU", 0) if self._gpus else resources.get("CPU", 0) // self._threads
        return len(self._running) < (self._workers or max(1, slots))

    def submit(self, order: Order, shared: bytes | None, inputs: Sequence[Input]) -> Future[Outcome]:
        for source in inputs:
            if source.digest not in self._stored:
                self._stored[source.digest] = self._ray.put(source.content)
        contents = [self._stored[source.digest] for source in inputs]
        reference = self._function.remote("cuda" if self._gpus else "cpu", self._threads, order, shared, *contents)
        future: Future[Outcome] = reference.future()
        self._running[future] = reference
        return future

    def close(self) -> None:
        self._ray.shutdown()
