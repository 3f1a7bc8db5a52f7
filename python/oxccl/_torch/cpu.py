"""A process group's communicator on the CPU, whose asynchronous calls make progress without the GIL."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import Error
from .._native import Communicator, Outcome
from .link import Link, Rendezvous
from .script import Script
from .work import CpuWork

CPU = torch.device("cpu")

Job = Callable[[Script], None]


class Unfinished(NamedTuple):
    results: Sequence[Tensor]
    # Of the native thread, unless Python has a part in writing the results.
    outcome: Outcome | None


class CpuLink(Link):
    """A native thread runs the calls in order. The link's own thread follows it, and takes the steps in Python."""

    def __init__(self, rendezvous: Rendezvous, comm: Communicator | None = None) -> None:
        super().__init__(rendezvous, CPU, comm)
        self._ordering = threading.RLock()
        # By their ids, oldest first; and those of them whose results Python writes.
        self._unfinished: dict[int, Unfinished] = {}
        self._late: dict[int, Unfinished] = {}
        # The scripts that wait until the link's thread has come to them.
        self._held: list[Script] | None = None

    def is_busy(self) -> bool:
        """Whether a call that starts now has anything to wait for."""
        last = next(reversed(self._unfinished.copy().values()), None)
        is_running = last is not None and (last.outcome is None or not last.outcome.has_succeeded())
        return is_running or bool(self._late) or self._held is not None

    def start(self, job: Job, results: Sequence[Tensor], inputs: Sequence[Tensor]) -> CpuWork:
        """Runs `job` beside the caller, after all that was started before."""
        script = self._record(job)
        with self._ordering:
            if not self.worker.is_current():
                return self._enqueue(job, script, results, inputs)
        # A callback's call goes ahead of those that the callback holds up.
        return CpuWork(self.worker.submit(lambda: self._run(script)), results)

    def hold(self) -> None:
        """Keeps later calls behind the callbacks of those so far, whose own calls then have one place on all ranks."""
        if not self.worker.is_current():
            self._in_turn(lambda: None)

    def _enqueue(self, job: Job, script: Script, results: Sequence[Tensor], inputs: Sequence[Tensor]) -> CpuWork:
        is_early = self._is_too_early(script, [*results, *inputs])
        call = Unfinished(results, None if is_early or script.last_steps else script.outcome)
        if is_early:
            outcome = self._in_turn(lambda: self._run(self._record(job)))
        else:
            script.start() if self._held is None else self._held.append(script)
            outcome = self.worker.submit(lambda: self._finish(script))
        self._unfinished[id(call)] = call
        if call.outcome is None:
            self._late[id(call)] = call
        outcome.add_done_callback(functools.partial(self._forget, id(call)))
        return CpuWork(outcome, results, call.outcome, self.hold)

    def _is_too_early(self, script: Script, tensors: Sequence[Tensor]) -> bool:
        """Whether the script would meet a tensor before an earlier call has written it."""
        earlier = self._unfinished if script.has_read else self._late
        if not earlier:
            return False
        writing = (it for it in earlier.copy().values() if it.outcome is None or not it.outcome.has_succeeded())
        return not {_memory(tensor) for call in writing for tensor in call.results}.isdisjoint(map(_memory, tensors))

    def _in_turn(self, step: Callable[[], None]) -> Future[Any]:
        """Has the link's thread take `step` after the calls so far, and before any later one starts."""
        held: list[Script] = []

        def take_and_release() -> None:
            try:
                step()
            finally:
                with self._ordering:
                    self._held = None if self._held is held else self._held
                    for script in held:
                        script.start()

        with self._ordering:
            outcome = self.worker.submit(take_and_release)
            self._held = held
        return outcome

    def _record(self, job: Job) -> Script:
        try:
            job(script := Script(self.connect()))
        except Error as error:
            raise self._report(error) from error.__cause__
        return script

    def _run(self, script: Script) -> None:
        script.start()
        self._finish(script)

    def _finish(self, script: Script) -> None:
        try:
            script.finish()
        except Error as error:
            raise self._report(error) from None

    def _forget(self, key: int, _: object) -> None:
        del self._unfinished[key]
        self._late.pop(key, None)


def _memory(tensor: Tensor) -> int:
    """The same for all tensors that could overlap."""
    has_storage = tensor.layout is torch.strided and not hasattr(tensor, "trigger_wait")
    return int(tensor.untyped_storage().data_ptr()) if has_storage else id(tensor)
