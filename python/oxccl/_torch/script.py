"""An asynchronous call on the CPU, cut into what needs the GIL and what the peers wait for."""

from collections.abc import Callable

import torch

from .. import _native


class Script(_native.Script):
    """It takes a communicator's place in a job. Its calls run later, on a thread that never takes the GIL."""

    def __init__(self, _comm: _native.Communicator) -> None:
        # Whether the job has read tensors already, and what it still has to do once its calls have ended.
        self.has_read = False
        self.last_steps: list[Callable[[], object]] = []

    def finish(self) -> None:
        """Waits for the calls, and takes the last steps."""
        if not self.outcome.wait():
            self.outcome.take()
        if self.last_steps:
            # The mode does not follow a tensor to this thread, and it allows writes to both kinds.
            with torch.inference_mode():
                while self.last_steps:
                    self.last_steps.pop(0)()


def note_read(comm: _native.Collectives | None) -> None:
    """Says that a job reads a tensor itself, ahead of its calls."""
    if isinstance(comm, Script):
        comm.has_read = True


def afterwards(comm: _native.Collectives | None, step: Callable[[], object]) -> None:
    """Takes `step` once the job's calls have ended. No call may depend on it."""
    if isinstance(comm, Script):
        comm.last_steps.append(step)
    else:
        step()
