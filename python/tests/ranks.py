"""Processes that stay up between tests, and run a test's body as the ranks of one job."""

import contextlib
import functools
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any

import pytest
import torch
import torch.distributed as dist

import oxccl

TIMEOUT = float(os.environ.get("OXCCL_TEST_TIMEOUT", "120"))
PATIENCE = timedelta(seconds=TIMEOUT / 2)
DIES_ON_PURPOSE = 77

# Every rank is forked from one process, which has done the slow imports.
PROCESSES = multiprocessing.get_context("forkserver")
# The compiler's modules may start CUDA, which a forked process could then not use.
PROCESSES.set_forkserver_preload(["pytest", "torch" if torch.cuda.is_available() else "torch._dynamo"])


class Skipped(str):
    """A rank's reason to skip a test."""


class Rank:
    """What a test's body is given."""

    def __init__(self, number: int, size: int, device: str, id: bytes, folder: str) -> None:
        self.number, self.size, self.id, self.folder = number, size, id, folder
        self.device = torch.device(device, number % torch.cuda.device_count() if device == "cuda" else None)
        self.next, self.previous = (number + 1) % size, (number - 1) % size

    @functools.cached_property
    def comm(self) -> oxccl.Communicator:
        return oxccl.Communicator(self.id, self.number, self.size, device=self.device, name="test")

    def join_torch(self) -> None:
        if not dist.is_initialized():
            store = dist.FileStore(f"{self.folder}/store", self.size)
            dist.init_process_group("oxccl", store=store, rank=self.number, world_size=self.size, timeout=PATIENCE)

    @functools.cached_property
    def gloo(self) -> dist.ProcessGroup:
        self.join_torch()
        return dist.new_group(backend="gloo", timeout=PATIENCE)

    def flag(self, name: str) -> None:
        """Tells the other ranks something, by other means than those under test."""
        open(f"{self.folder}/{name}", "w").close()

    def await_flag(self, name: str) -> None:
        while not os.path.exists(f"{self.folder}/{name}"):
            time.sleep(0.005)


def _serve(pipe: Connection, *place: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    rank = Rank(*place)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    if rank.device.type == "cuda":
        torch.cuda.set_device(rank.device)
    with contextlib.suppress(EOFError, BrokenPipeError, ConnectionResetError):
        while True:
            body, parameter, arguments = pipe.recv()
            try:
                body(**{parameter: rank}, **arguments)
            except pytest.skip.Exception as skip:
                pipe.send(Skipped(skip.msg))
            except BaseException:
                pipe.send(traceback.format_exc())
            else:
                pipe.send(None)
    # Under MPS, a process that ends with kernels running can bring down others.
    if rank.device.type == "cuda" and dist.is_initialized():
        dist.distributed_c10d._abort_process_group()
    if rank.device.type == "cuda" and "comm" in vars(rank):
        rank.comm.abort()


class Ranks:
    """They start with the first test, and again after one that fails."""

    def __init__(self, size: int, device: str) -> None:
        self.size, self.device = size, device
        self._processes: dict[Connection, Any] = {}

    def run(self, body: Callable[..., None], parameter: str, arguments: dict[str, Any]) -> None:
        if not self._processes:
            self._start()
        try:
            for pipe in self._processes:
                pipe.send((body, parameter, arguments))
            skipped = self._await_all()
        except BaseException:
            self.stop()
            raise
        if skipped:
            pytest.skip(skipped)

    def stop(self) -> None:
        for pipe in self._processes:
            pipe.close()
        for process in self._processes.values():
            process.join(2)
            process.kill()
            process.join()
        self._processes = {}

    def _start(self) -> None:
        self._folder, id = tempfile.TemporaryDirectory(), oxccl.unique_id()
        for number in range(self.size):
            ours, theirs = PROCESSES.Pipe()
            place = (number, self.size, self.device, id, self._folder.name)
            self._processes[ours] = PROCESSES.Process(target=_serve, args=(theirs, *place), name=f"rank {number}")
            self._processes[ours].start()
            theirs.close()

    def _await_all(self) -> Skipped | None:
        running, skipped = dict(self._processes), None
        while running:
            ready: Any = wait(list(running), TIMEOUT)
            assert ready, f"{[process.name for process in running.values()]} did not end in {TIMEOUT} s"
            process = running.pop(ready[0])
            try:
                failure = ready[0].recv()
            except EOFError:
                process.join()
                failure = None if process.exitcode == DIES_ON_PURPOSE else f"it ended with {process.exitcode}"
            if isinstance(failure, Skipped):
                skipped = failure
            elif failure is not None:
                raise AssertionError(f"{process.name}: {failure}")
        return skipped
