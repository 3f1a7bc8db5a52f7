"""Tagged sends and receives on the CPU. Native threads carry and match them, and one thread here follows their ends."""

import functools
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._errors import Error
from . import calls
from .errors import translate
from .link import STOP_SECONDS
from .work import CpuWork
from .worker import Worker, settle

# The seconds between looks at the clock.
NAP = 0.1


class Mail:
    def __init__(self, comm: _native.Communicator, timeout: float) -> None:
        self._native = _native.Mail(comm, timeout)
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._open: dict[int, tuple[Future[Any], Callable[[], Any]]] = {}
        self._worker, self._is_followed = Worker(), False

    def send(self, tensor: Tensor, peer: int, tag: int) -> CpuWork:
        data = calls.dense(None, tensor)
        return self._start(functools.partial(self._native.send, data, peer, tag), tensor, tensor)

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> CpuWork:
        data = calls.dense(None, tensor)
        return self._start(functools.partial(self._native.recv, data, peer, tag), tensor, data)

    def set_timeout(self, timeout: float) -> None:
        self._native.set_timeout(timeout)

    def leave(self, *, gently: bool) -> None:
        self._native.close(gently=gently)
        self._worker.stop(STOP_SECONDS)

    def _start(self, post: Callable[[int], _native.Outcome], tensor: Tensor, data: Tensor) -> CpuWork:
        def finish() -> Any:
            try:
                sender = native.take()
            except Error as error:
                raise translate(error) from None
            if data is not tensor:
                with torch.inference_mode():
                    calls.write_back(None, tensor, data)
            return sender

        outcome: Future[Any] = Future()
        self._worker.check_process()
        with self._lock:
            try:
                native = post(number := next(self._numbers))
            except Error as error:
                raise translate(error) from error.__cause__
            self._open[number] = outcome, finish
            was_followed, self._is_followed = self._is_followed, True
        if not was_followed:
            self._worker.submit(self._follow)
        return CpuWork(outcome, [tensor], native if data is tensor else None)

    def _follow(self) -> None:
        while True:
            with self._lock:
                if not self._open:
                    self._is_followed = False
                    return
            for number in self._native.take_ended(NAP):
                with self._lock:
                    outcome, finish = self._open.pop(number)
                settle(outcome, finish)
