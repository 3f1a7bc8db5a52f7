"""A process group's communicator on the CPU, whose asynchronous calls make progress without the GIL."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._errors import Error
from .._native import Communicator, Outcome
from .link import Link, Rendezvous
from .script import Script
from .work import CpuWork

CPU = torch.device("cpu")

Job = Callable[[Script], None]


class CpuLink(Link):
    """A native thread runs the calls in order. The link's own thread follows it, and takes the steps in Python."""

    def __init__(self, rendezvous: Rendezvous, comm: Communicator | None = None) -> None:
        super().__init__(rendezvous, CPU, comm)
        self._ordering = threading.RLock()
        self._last: Outcome | None = None
        # The scripts that wait until the link's thread has come to them.
        self._held: list[Script] | None = None

    def is_busy(self) -> bool:
        """Whether a call that starts now has anything to wait for."""
        return self._held is not None or (self._last is not None and not self._last.has_succeeded())

    def start(self, job: Job, results: Sequence[Tensor], inputs: Sequence[Tensor]) -> CpuWork:
        """Runs `job` beside the caller, after all that was started before."""
        try:
            job(script := Script(self.connect()))
        except Error as error:
            raise self._report(error) from error.__cause__
        if self.worker.is_current():
            # A callback's call goes ahead of those that the callback holds up.
            script.start()
            return CpuWork(self.worker.submit(lambda: self._finish(script)), results)
        native = None if script.last_step else script.outcome
        with self._ordering:
            script.start() if self._held is None else self._held.append(script)
            self._last = script.outcome
            return CpuWork(self.worker.submit(lambda: self._finish(script)), results, native, self.hold)

    def hold(self) -> None:
        """Keeps later calls behind the callbacks of those so far, whose own calls then have one place on all ranks."""
        held: list[Script] = []

        def release() -> None:
            with self._ordering:
                for script in held:
                    script.start()
                self._held = None if self._held is held else self._held

        if not self.worker.is_current():
            with self._ordering:
                self.worker.submit(release)
                self._held = held

    def _finish(self, script: Script) -> None:
        try:
            script.finish()
        except Error as error:
            raise self._report(error) from None
