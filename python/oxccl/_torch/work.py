"""The handles that calls return."""

import concurrent.futures
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._native import Outcome
from . import callbacks
from .errors import InvalidArgumentError, RankTimeoutError
from .worker import settle

NO_TIMEOUT = timedelta(0)


def _is_for_ddp() -> bool:
    """Whether the caller of `get_future` is C++, in a backward pass."""
    caller = sys._getframe(1).f_back
    is_python = caller is not None and caller.f_code.co_name != "_engine_run_backward"
    return not is_python and torch._C._current_graph_task_id() != -1


def _raising_after_backward(wait: Callable[[], object]) -> Callable[[], None]:
    """Keeps an error of `wait` for the end of this backward pass, since a future would pass on only its text."""
    # Whichever comes first: the error, or None for the end.
    first: list[Exception | None] = []

    def wait_quietly() -> None:
        try:
            wait()
        except Exception as error:
            first.append(error)
            if first[0] is None:
                raise

    def end() -> None:
        first.append(None)
        if first[0] is not None:
            raise first[0]

    # In two steps it comes behind DDP's own callback, which waits for the futures.
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(end))
    return wait_quietly


class Work(dist.Work):
    """A call that is complete when `outcome` is."""

    # The number of the group's last collective, when this call was made.
    sequence_number = 0

    def __init__(self, outcome: concurrent.futures.Future[Any], results: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.outcome = outcome
        # Whether the program has the outcome, or is waiting for it.
        self.is_read = False
        self._results = list(results)

    def is_completed(self) -> bool:
        return self.outcome.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        self.is_read |= self.outcome.done()
        return self.outcome.exception() if self.outcome.done() else None

    def result(self) -> list[torch.Tensor]:
        return self._results

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        if timeout > NO_TIMEOUT and not self._completes_within(timeout.total_seconds()):
            raise RankTimeoutError(f"the call is not complete after {timeout.total_seconds():g} s")
        self.synchronize()
        return True

    def synchronize(self) -> None:
        self.is_read = True
        self.outcome.result()

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        self.is_read = True
        ended: torch.futures.Future[None] = self._new_future()
        wait = _raising_after_backward(self.wait) if _is_for_ddp() else self.wait

        def results(_: object) -> list[torch.Tensor]:
            wait()
            return self._results

        # Only what a callback raises reaches C++ as an error.
        future = ended.then(results)
        self._complete(ended)
        return future

    def _complete(self, ended: torch.futures.Future[None]) -> None:
        self.outcome.add_done_callback(lambda _: ended.set_result(None))

    def _get_sequence_number(self) -> int:
        return self.sequence_number

    def _new_future(self) -> torch.futures.Future[None]:
        return torch.futures.Future()

    def _completes_within(self, seconds: float) -> bool:
        return bool(concurrent.futures.wait([self.outcome], seconds).done)


class CpuWork(Work):
    """`native` succeeds a little ahead of `outcome`, if no step in Python follows it. `hold` is its link's."""

    def __init__(
        self,
        outcome: concurrent.futures.Future[Any],
        results: Sequence[torch.Tensor],
        native: Outcome | None = None,
        hold: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(outcome, results)
        self._native, self._hold = native, hold

    def is_completed(self) -> bool:
        return self.outcome.done() or (self._native is not None and self._native.has_succeeded())

    def synchronize(self) -> None:
        self.is_read = True
        if self._native is None or not self._native.wait():
            self.outcome.result()

    def _complete(self, ended: torch.futures.Future[None]) -> None:
        if self._hold is not None:
            callbacks.watch()
            callbacks.holds[ended] = self._hold
        super()._complete(ended)
        self.outcome.add_done_callback(lambda _: callbacks.holds.pop(ended, None))

    def before_end(self, step: Callable[[BaseException | None], None]) -> None:
        """Has the call count as complete only once `step` has been given its error, or None."""
        earlier, later = self.outcome, concurrent.futures.Future[Any]()

        def take_step() -> Any:
            step(earlier.exception())
            return earlier.result()

        self.outcome, self._native = later, None
        earlier.add_done_callback(lambda _: settle(later, take_step))

    def _source_rank(self) -> int:
        self.is_read = True
        sender = self.outcome.result()
        if sender is None:
            raise InvalidArgumentError("only a receive has a source")
        return int(sender)

    source_rank = _source_rank


class GpuWork(Work):
    """A call in a stream of the backend's. The result of `outcome` is an event behind it."""

    def __init__(
        self,
        outcome: concurrent.futures.Future[Any],
        results: Sequence[torch.Tensor],
        device: torch.device,
        check: Callable[[], None],
    ) -> None:
        super().__init__(outcome, results)
        self._device = device
        self._check = check

    def is_completed(self) -> bool:
        return self.outcome.done() and (self.outcome.exception() is not None or self.outcome.result().query())

    def synchronize(self) -> None:
        """Holds the current stream, and not the thread."""
        self.is_read = True
        torch.cuda.current_stream(self._device).wait_event(self.outcome.result())
        self._check()

    def block_current_stream(self) -> None:
        self.synchronize()

    def _new_future(self) -> torch.futures.Future[None]:
        # Its callback runs in a fresh stream, and whoever uses the callback's result waits for that stream.
        return torch.futures.Future(devices=[self._device])

    def _completes_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.is_completed():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.0002)
        return True


class Several(dist.Work):
    """The calls of a coalescing block."""

    def __init__(self, parts: Sequence[dist.Work]) -> None:
        super().__init__()
        self._parts = parts

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        return all(part.wait(timeout) for part in self._parts)


class Done(Several):
    """A call that has ended, or is in the caller's own stream."""

    def __init__(self) -> None:
        super().__init__([])

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        return True
