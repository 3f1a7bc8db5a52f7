"""Tagged sends and receives on the CPU. Native threads carry and match them, and one thread here follows their ends."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._errors import Error
from . import calls
from .errors import translate
from .link import STOP_SECONDS
from .work import CpuWork
from .worker import Worker, settle

# The seconds between looks at the clock, and at the store while a receive from any rank may have a new sender.
LONG_NAP, SHORT_NAP = 0.1, 0.005


class Mail:
    """A sender also tells the store of its first message to a rank, which that rank's receives from any rank read."""

    def __init__(self, comm: _native.Communicator, store: dist.Store, timeout: float) -> None:
        self._native = _native.Mail(comm, timeout)
        self._store, self._rank, self._size = store, comm.rank, comm.size
        self._receivers, self._senders = {comm.rank}, {comm.rank}
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._open: dict[int, tuple[Future[Any], Callable[[], Any]]] = {}
        self._from_any: set[int] = set()
        self._worker, self._is_followed = Worker(), False

    def send(self, tensor: Tensor, peer: int, tag: int) -> CpuWork:
        data = calls.dense(None, tensor)
        work = self._start(functools.partial(self._native.send, data, peer, tag), tensor, tensor, is_from_any=False)
        if peer not in self._receivers:
            self._receivers.add(peer)
            # A group that has shrunk may have lost its store, and named receives need none.
            with contextlib.suppress(RuntimeError):
                self._store.append(f"senders to {peer}", f"{self._rank} ")
        return work

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> CpuWork:
        data = calls.dense(None, tensor)
        return self._start(functools.partial(self._native.recv, data, peer, tag), tensor, data, peer is None)

    def set_timeout(self, timeout: float) -> None:
        self._native.set_timeout(timeout)

    def leave(self, *, gently: bool) -> None:
        self._native.close(gently=gently)
        self._worker.stop(STOP_SECONDS)

    def _start(
        self, post: Callable[[int], _native.Outcome], tensor: Tensor, data: Tensor, is_from_any: bool
    ) -> CpuWork:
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
            if is_from_any:
                self._from_any.add(number)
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
            is_listening = bool(self._from_any) and len(self._senders) < self._size and self._listen()
            for number in self._native.take_ended(SHORT_NAP if is_listening else LONG_NAP):
                with self._lock:
                    outcome, finish = self._open.pop(number)
                    self._from_any.discard(number)
                settle(outcome, finish)

    def _listen(self) -> bool:
        """Connects the new senders, and says whether the store could be asked."""
        key = f"senders to {self._rank}"
        try:
            senders = set(map(int, self._store.get(key).split())) if self._store.check([key]) else set()
        except RuntimeError:
            return False
        for sender in senders - self._senders:
            self._native.listen(sender)
        self._senders |= senders
        return True
