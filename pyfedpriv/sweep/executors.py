"""Where points run: in this process, in others on this machine, or on a Ray cluster."""

import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from typing import Any, Protocol
from urllib.parse import urlsplit

import joblib
import torch

from ..core.devices import choose_device
from ..core.errors import InputError
from ..core.plugins import blaming
from ..core.progress import Log
from .jobs.base import Input
from .worker import Order, Outcome, carry_out, run_order


class Executor(Protocol):
    """Hands orders to workers. A future that raises means that its worker died."""

    def has_room(self) -> bool: ...

    def submit(self, order: Order, shared: bytes | None, inputs: Sequence[Input]) -> Future[Outcome]: ...

    def close(self) -> None: ...


class InProcess:
    """Runs one point at a time in the caller's process, whose objects need be in no file. An error stops it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._uncollected = False

    def has_room(self) -> bool:
        """After a point it says no once, so that the driver stores that point before it starts the next."""
        room = not self._uncollected
        self._uncollected = False
        return room

    def submit(self, order: Order, shared: bytes | None, inputs: Sequence[Input]) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        future.set_result(run_order(self._device, order, shared, [source.content for source in inputs]))
        self._uncollected = True
        return future

    def close(self) -> None:
        pass


def _start_worker(lifeline: Any, start_method: str | None) -> None:
    """End this worker when the driver closes the lifeline, or is killed.

    A spawned process spawns its own children too. The user's DataLoader must start its workers as it does in the
    driver, where they may be forked, and so need nothing that can be pickled.
    """
    multiprocessing.set_start_method(start_method, force=True)

    def watch() -> None:
        lifeline.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def local_devices(device: str, workers: int | None, threads: int) -> list[str]:
    """The device of each worker on this machine."""
    chosen = choose_device(device)
    if chosen.type == "cuda" and chosen.index is None:
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    else:
        devices = [str(chosen)] * (max(1, joblib.cpu_count() // threads) if chosen.type == "cpu" else 1)
    return [devices[index % len(devices)] for index in range(workers or len(devices))]


class Local:
    """Workers on this machine, one for each GPU or `threads` cores. Each has its own pool, so it crashes alone."""

    def __init__(self, device: str, workers: int | None, threads: int) -> None:
        self._devices = local_devices(device, workers, threads)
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
            arguments = self._lifeline[0], multiprocessing.get_start_method(allow_none=True)
            self._pools[slot] = ProcessPoolExecutor(1, self._context, _start_worker, arguments)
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


def _connect(ray: Any, address: str) -> None:
    """Join a cluster. Ray itself would retry for minutes where none answers, and for one off its nodes."""
    unanswered = f"No Ray cluster answers at {address}. Start one, and give its head node's HOST:PORT"
    off_cluster = (
        f"A Ray cluster answers at {address}, but this machine is none of its nodes. Run the sweep on a node, or make "
        f"this one a node that takes no work: ray start --address {address} --num-cpus 0 --num-gpus 0"
    )
    if address != "auto":
        with blaming(unanswered):
            place = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((place.hostname or "", place.port or 0), timeout=10).close()
        # Ray has no public way to ask this. Where a release lacks the private one, `init` finds out.
        local_nodes = getattr(ray._private.services, "find_node_ids", None)
        if "://" not in address and local_nodes and not local_nodes():
            raise InputError(off_cluster)
    with blaming(unanswered):
        try:
            ray.init(address, logging_level="ERROR", log_to_driver=False)
        except RuntimeError as error:
            if "No node info found" in str(error):  # It is a node of another cluster.
                raise InputError(off_cluster) from error
            raise


def _node_resources(ray: Any) -> list[dict[str, float]]:
    """The resources of each node that is up, and of each kind that the autoscaler may start, if it tells."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    with suppress(Exception):  # Ray has no public way to ask this, and its older autoscaler does not tell.
        groups = ray._private.state.state.get_cluster_config().node_group_configs
        nodes += [dict(group.resources) for group in groups if group.max_count]
    return nodes


class Cluster:
    """Workers on a Ray cluster, whose object store carries inputs and results. A point takes a GPU if any exist."""

    def __init__(self, address: str, device: str, workers: int | None, threads: int, log: Log) -> None:
        if device not in ("auto", "cpu", "cuda"):
            raise InputError("Ray hands out the GPUs, so with --ray the device must be auto, cpu or cuda.")
        with blaming("--ray needs the ray extra: pip install 'pyfedpriv[ray]'"):
            import ray
        _connect(ray, address)
        self._ray, self._workers, self._threads, nodes = ray, workers, threads, _node_resources(ray)
        self._gpus = int(device == "cuda" or (device == "auto" and any(node.get("GPU") for node in nodes)))
        if not any(node.get("CPU", 0) >= threads and node.get("GPU", 0) >= self._gpus for node in nodes):
            self.close()
            raise InputError(
                f"No node at {address} has {threads} CPU and {self._gpus} GPU. Check --threads and --device, or start "
                "such a node."
            )
        if self._gpus and not ray.cluster_resources().get("GPU"):
            log("No GPU is up, so points wait for the autoscaler to start one. --workers asks it for more.")
        elif not self._gpus and device == "auto":
            log("The cluster shows no GPU, so points run on CPUs. If it can start GPU nodes, start one first.")
        # With any retries, Ray repeats a task that is killed for memory without end, so the driver does the retrying.
        # A worker keeps the GPU that it first used, whichever Ray gives it later, so there each takes one task.
        self._function = ray.remote(num_cpus=threads, num_gpus=self._gpus, max_calls=self._gpus, max_retries=0)(
            carry_out
        )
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
