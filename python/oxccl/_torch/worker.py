"""A thread that runs jobs in order."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from .errors import InvalidUsageError


class Worker:
    """Unlike an executor, it lets a callback wait for a new job, and lets the process exit under a job that waits."""

    def __init__(self) -> None:
        # A job stays here until its callbacks have run too.
        self.jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._bell: SimpleQueue[bool] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._staffing = threading.Lock()
        self._process = os.getpid()

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        """Runs `job` behind the earlier ones; but from a callback at once, since that holds up all later jobs."""
        self.check_process()
        outcome: Future[Any] = Future()
        if self.is_current():
            settle(outcome, job)
            return outcome
        with self._staffing:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="oxccl", daemon=True)
                self._thread.start()
            self.jobs.append((job, outcome))
            self._bell.put(True)
        return outcome

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise InvalidUsageError("this process was forked from the group's: a child must make its own")

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def is_busy(self) -> bool:
        return not all(outcome.done() for _, outcome in self.jobs.copy())

    def stop(self, patience: float) -> None:
        """Ends the thread once it has no job, and waits so many seconds for that. A later job starts another."""
        thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            self._bell.put(False)
            thread.join(patience)

    def _serve(self) -> None:
        while True:
            while self._bell.get():
                settle(self.jobs[0][1], self.jobs[0][0])
                self.jobs.popleft()
            with self._staffing:
                if not self.jobs:
                    self._thread = None
                    return
            self._bell.put(False)


def settle(outcome: Future[Any], job: Callable[[], Any]) -> None:
    """Gives `outcome` the result of `job`, or its exception."""
    try:
        result = job()
    except Exception as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(result)
