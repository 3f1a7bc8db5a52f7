"""One communicator of a process group, and the thread or stream in which its calls overlap the caller's work."""

import contextlib
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._errors import Error
from .._native import Communicator, ShownWait, call_site, new_stream, unique_id
from .errors import AbortedError, InvalidArgumentError, InvalidUsageError, RankTimeoutError, translate
from .work import GpuWork, Work
from .worker import Worker

Job = Callable[[Communicator], None]

# How long leaving waits for a thread whose calls have been ended.
STOP_SECONDS = 1.0

# The sends and receives on GPUs that are still with their threads.
_UNLAUNCHED: set[Future[Any]] = set()
_GPU_CHANNELS: weakref.WeakSet["GpuChannel"] = weakref.WeakSet()
# For each GPU, those of channels that have gone. PyTorch's allocator may use a stream at any later time.
_SPARE_STREAMS: defaultdict[int, list[int]] = defaultdict(list)


def labelled(name: str, job: Job) -> Job:
    """Has messages, status and traces show the calls of `job` as the user's call `name`, which is being made now."""
    site = call_site()

    def run(comm: Communicator) -> None:
        comm.label(name, site)
        job(comm)

    return run


def channel_blocks(earlier_channels: int) -> int:
    """Later channels get fewer, since receives that fill the GPU would keep out the sends that the peers wait for."""
    return max(32 >> earlier_channels // 2, 4)


def nap(waited: float) -> None:
    """Between looks at a store, whose own wait would keep other threads from it, and Ctrl-C from this one."""
    time.sleep(min(0.0005 + waited / 8, 0.1))


class Rendezvous(NamedTuple):
    """Where and as whom a rank joins a communicator. `members` are its ranks, as the process group numbers them."""

    store: dist.Store
    name: str
    members: Sequence[int]
    rank: int
    timeout: float
    # Checks the group's first communicator, which hears of a rank's death.
    parent: Callable[[], None] | None = None
    max_blocks: int | None = None
    global_rank: int | None = None
    # What messages call the communicator, if not `name`.
    title: str | None = None
    # Shows a wait in the store for a rank of the group.
    show_wait: Callable[[int], ShownWait] | None = None
    # Hears of each error that a call meets.
    on_error: Callable[[Error], None] | None = None


class Link:
    """A communicator that is made on its first use, with an id that goes through the store."""

    def __init__(self, rendezvous: Rendezvous, device: torch.device, comm: Communicator | None = None) -> None:
        self.worker = Worker()
        self.device = device
        self._rendezvous = rendezvous
        self._comm = comm
        self._has_left = self._has_raised = False

    def connect(self) -> Communicator:
        if self._comm is None:
            self._comm = self._join()
            self._comm.set_timeout(self._rendezvous.timeout)
            if self._has_left:
                self._comm.abort()
        return self._comm

    def call(self, job: Job) -> None:
        """Runs `job` on this thread."""
        comm = self._comm or self.connect()
        try:
            job(comm)
        except Error as error:
            raise self._report(error) from error.__cause__

    def check(self) -> None:
        self.call(Communicator.check)

    def set_timeout(self, timeout: float) -> None:
        self._rendezvous = self._rendezvous._replace(timeout=timeout)
        if self._comm is not None:
            self._comm.set_timeout(timeout)

    def raise_unseen_mismatch(self) -> None:
        """A call in a stream, or a broadcast's root, can return before the ranks' calls are known to differ."""
        if self._comm is not None and not self._has_raised and not self.worker.is_busy():
            try:
                self.call(Communicator.synchronize)
            except InvalidUsageError:
                raise
            except Error:
                pass

    def leave(self, *, gently: bool) -> None:
        """Gently, it completes the calls in streams, unless one still waits on the thread."""
        self._has_left = True
        try:
            if self._comm is not None and gently and not self.worker.is_busy():
                self._comm.close()
            elif self._comm is not None:
                self._comm.abort()
        except Error as error:
            raise self._report(error) from None
        finally:
            self.worker.stop(STOP_SECONDS)

    def _join(self) -> Communicator:
        store, name, members, rank, timeout, _, max_blocks, global_rank, title, *_ = self._rendezvous
        if rank > 0:
            if rank == 1:
                store.set(f"{name} wanted", "")
            self._await_key(name, members[0])
            id = store.get(name)
        else:
            # A p2p channel may wait long for its other end, and only this wait can be ended from another thread.
            if len(members) > 1:
                self._await_key(f"{name} wanted", members[1])
            store.delete_key(f"{name} wanted")
            try:
                id = unique_id()
            except Error as error:
                raise translate(error) from None
            store.set(name, id)
        try:
            try:
                comm = Communicator(
                    id,
                    rank,
                    len(members),
                    device=self.device,
                    name=title or name,
                    timeout=timeout,
                    max_blocks=max_blocks,
                    global_rank=global_rank,
                    group_rank=members[rank],
                )
            finally:
                if rank == 0:
                    store.delete_key(name)
            # A store can outlive the group, and the next group of this name must not find the old id.
            comm.barrier()
        except Error as error:
            raise self._report(error) from None
        return comm

    def _await_key(self, key: str, setter: int) -> None:
        show_wait = self._rendezvous.show_wait
        with contextlib.closing(show_wait(setter)) if show_wait else contextlib.nullcontext() as shown:
            self._poll_key(key, setter, shown)

    def _poll_key(self, key: str, setter: int, shown: ShownWait | None) -> None:
        started = time.monotonic()
        while self._has_left or not self._rendezvous.store.check([key]):
            rendezvous = self._rendezvous
            if self._has_left:
                raise AbortedError("the process group was aborted or destroyed")
            if rendezvous.parent is not None:
                rendezvous.parent()
            waited = time.monotonic() - started
            if waited > rendezvous.timeout:
                raise RankTimeoutError(
                    f"rank {setter} did not join {rendezvous.name!r} in {rendezvous.timeout:g} s", [setter]
                )
            if shown is not None:
                shown.warn_if_long()
            nap(waited)

    def _report(self, error: Error) -> Error:
        """An error of the communicator as the program gets it, with the ranks of the process group."""
        error = translate(error)
        error.ranks = tuple(self._rendezvous.members[rank] for rank in error.ranks)
        self._has_raised |= not isinstance(error, InvalidArgumentError)
        if self._rendezvous.on_error is not None:
            self._rendezvous.on_error(error)
        return error


class GpuLink(Link):
    """Its calls are enqueued by the calling thread."""

    def __init__(self, rendezvous: Rendezvous, device: torch.device) -> None:
        super().__init__(rendezvous, device)
        self.stream = torch.cuda.Stream(device, priority=-1)

    def is_busy(self) -> bool:
        return self.worker.is_busy()

    def start(self, job: Job, results: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> Work:
        """Runs `job` beside the caller, after all that was started before."""
        outcome: Future[Any] = Future()
        outcome.set_result(self._enqueue(job, self._hand_over([*results, *inputs])))
        return GpuWork(outcome, results, self.device, self.check)

    def synchronize(self) -> None:
        self.call(Communicator.synchronize)
        torch.cuda.current_stream(self.device).synchronize()

    def _hand_over(self, tensors: Sequence[torch.Tensor]) -> torch.cuda.Event:
        """Keeps the tensors' memory from reuse under the call, and marks the point at which they are ready."""
        for tensor in tensors:
            tensor.record_stream(self.stream)
        return torch.cuda.current_stream(self.device).record_event()

    def _enqueue(self, job: Job, ready: torch.cuda.Event) -> torch.cuda.Event:
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            self.stream.wait_event(ready)
            self.call(job)
            return self.stream.record_event()


class GpuChannel(GpuLink):
    """For one direction between two ranks. Its calls are enqueued by its thread, since set-up waits for the peer."""

    def __init__(self, rendezvous: Rendezvous, device: torch.device) -> None:
        super().__init__(rendezvous._replace(max_blocks=channel_blocks(len(_GPU_CHANNELS))), device)
        _GPU_CHANNELS.add(self)
        # PyTorch deals out the same 32 streams again and again, and channels that shared one could wait for each other.
        spare = _SPARE_STREAMS[device.index]
        self.stream = torch.cuda.ExternalStream(spare.pop() if spare else new_stream(device.index), device)
        weakref.finalize(self, spare.append, self.stream.cuda_stream)
        self._last: torch.cuda.Event | None = None

    def start(self, job: Job, results: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> Work:
        ready, is_captured = self._hand_over([*results, *inputs]), torch.cuda.is_current_stream_capturing()

        def enqueue() -> torch.cuda.Event:
            torch.cuda.set_device(self.device)
            self.connect()
            # Streams share hardware queues, where a kernel behind its predecessor would block the other direction's.
            if self._last is not None and not is_captured:
                self._last.synchronize()
            with torch.inference_mode():
                event = self._enqueue(job, ready)
            self._last = None if is_captured else event
            return event

        outcome = self.worker.submit(enqueue)
        _UNLAUNCHED.add(outcome)
        outcome.add_done_callback(_UNLAUNCHED.discard)
        return ChannelWork(outcome, results, self.device, self.check)


class ChannelWork(GpuWork):
    def synchronize(self) -> None:
        self.is_read = True
        event = self.outcome.result()
        # A stream that waits could likewise block a transfer that is yet to be launched, and that the peer needs first.
        if _UNLAUNCHED and not torch.cuda.is_current_stream_capturing():
            event.synchronize()
        super().synchronize()
