"""The errors of asynchronous calls that nobody waits for."""

import logging
from collections import deque
from concurrent.futures import Future
from typing import Any

from .._errors import AbortedError
from .work import Work


class Unread:
    """Logs each such error when it comes, and keeps it for the group's next call or its end."""

    def __init__(self) -> None:
        self._failed: deque[tuple[Work, BaseException]] = deque()
        # Messages, since all calls on a failed communicator give its one error.
        self._logged: set[str] = set()
        self._read: set[str] = set()

    def watch(self, work: Work, kind: type[Exception]) -> None:
        def on_done(outcome: Future[Any]) -> None:
            error = outcome.exception()
            if isinstance(error, kind) and not isinstance(error, AbortedError):
                self._failed.append((work, error))
                if not work.is_read and str(error) not in self._logged:
                    self._logged.add(str(error))
                    logging.getLogger("oxccl").error("an asynchronous call has failed: %s", error)

        work.outcome.add_done_callback(on_done)

    def check(self) -> None:
        """Raises the first error that the program has not read, from any call."""
        if self._failed:
            self._read.update(str(error) for work, error in self._failed.copy() if work.is_read)
            while self._failed:
                _, error = self._failed.popleft()
                if str(error) not in self._read:
                    self._read.add(str(error))
                    raise error
