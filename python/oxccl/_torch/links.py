"""The communicators of one process group: one for each kind of device, and p2p channels for sends and receives."""

import atexit
import concurrent.futures
import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from .._native import Communicator
from . import calls
from .cpu import CpuLink
from .errors import InvalidArgumentError
from .link import STOP_SECONDS, GpuChannel, GpuLink, Link, Rendezvous, labelled
from .mail import Mail
from .unread import Unread
from .work import Work


class Links:
    """A p2p channel serves one direction between two ranks, so that no message waits behind an unrelated call."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        global_ranks: Sequence[int],
        timeout: float,
        name: str,
        comm: Communicator | None = None,
    ) -> None:
        """`comm` is the group's communicator on the CPU, if it has one already."""
        self._rendezvous = Rendezvous(
            store, f"torch {name}", range(len(global_ranks)), rank, timeout, global_rank=global_ranks[rank]
        )
        self.host = CpuLink(self._rendezvous, comm)
        self.gpu: GpuLink | None = None
        self._channels: dict[tuple[int, int], GpuChannel] = {}
        self.unread = Unread()
        self._making = threading.RLock()
        self._process = os.getpid()
        self._has_left = False
        # A store can outlive the group, and the next group of this name must not find its keys.
        nonce = bytearray(os.urandom(8))
        self.host.call(lambda comm: comm.all_reduce(nonce, op="max"))
        self.store = dist.PrefixStore(nonce.hex(), store)
        self._rendezvous = self._rendezvous._replace(store=self.store, parent=self.host.check)
        self._mail = Mail(self.host.connect(), timeout)
        atexit.register(self._leave_at_exit)

    @property
    def timeout(self) -> float:
        return self._rendezvous.timeout

    def rename(self, title: str) -> None:
        """PyTorch describes a group after it has made it, and before its first call."""
        self._rendezvous = self._rendezvous._replace(title=title)
        self.host.connect().rename(title)

    def tell_of_gpu_errors(self, on_error: Callable[[Exception], None]) -> None:
        """Those come after their calls have returned."""
        self._rendezvous = self._rendezvous._replace(on_error=on_error)

    def set_timeout(self, timeout: float) -> None:
        if timeout <= 0:
            raise InvalidArgumentError(f"the timeout is {timeout:g} s, and must be positive")
        with self._making:
            self._rendezvous = self._rendezvous._replace(timeout=timeout)
            self._mail.set_timeout(timeout)
            for link in self._all():
                link.set_timeout(timeout)

    def on_gpu(self, tensor: torch.Tensor) -> GpuLink:
        if self.gpu is None:
            with self._making:
                show_wait = functools.partial(self.host.connect().show_wait, "set-up")
                rendezvous = self._rendezvous._replace(name=f"{self._rendezvous.name} gpu", show_wait=show_wait)
                self.gpu = self.gpu or GpuLink(rendezvous, self._gpu_of(tensor))
        return self.gpu

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Work:
        if tensor.is_cpu:
            return self._mail.send(tensor, peer, tag)
        return self._channel(peer, calls.SENDER, tensor).start(
            labelled("send", lambda comm: calls.send(comm, tensor)), [tensor], []
        )

    def recv(self, tensor: torch.Tensor, peer: int | None, tag: int) -> Work:
        if tensor.is_cpu:
            return self._mail.recv(tensor, peer, tag)
        if peer is None:
            raise InvalidArgumentError(
                "only a tensor on the CPU can be received from any rank: name the sender with `src`"
            )
        return self._channel(peer, calls.RECEIVER, tensor).start(
            labelled("recv", lambda comm: calls.recv(comm, tensor)), [tensor], []
        )

    def end(self, patience: float | None) -> None:
        """Waits so many seconds for the collectives so far, leaves, and raises any error that is unread."""
        if os.getpid() != self._process:
            return
        try:
            if self.host.worker.jobs:
                concurrent.futures.wait([self.host.worker.submit(lambda: None)], patience)
            self.unread.check()
            for link in self._all():
                link.raise_unseen_mismatch()
        finally:
            self.leave(gently=True)
        # The ends of sends and receives are all known only now.
        self.unread.check()

    def leave(self, *, gently: bool) -> None:
        atexit.unregister(self._leave_at_exit)
        self._has_left = True
        # One that raises must not keep the others from leaving.
        with contextlib.ExitStack() as leaving:
            for link in reversed(self._all()):
                leaving.callback(link.leave, gently=gently)
            leaving.callback(self._mail.leave, gently=gently)

    def _all(self) -> list[Link]:
        return [link for link in [*self._channels.values(), self.gpu, self.host] if link is not None]

    def _leave_at_exit(self) -> None:
        """A thread that is inside PyTorch when the interpreter ends would crash the process."""
        if hasattr(sys, "last_value") and os.getpid() == self._process:
            self.leave(gently=False)
            return
        try:
            self.end(STOP_SECONDS)
        except Exception:
            # Python ignores what an exit handler raises, and would end with status 0.
            traceback.print_exc()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)

    def _channel(self, peer: int, role: int, tensor: torch.Tensor) -> GpuChannel:
        key = (peer, role)
        with self._making:
            if key not in self._channels:
                self._channels[key] = self._new_channel(peer, role, tensor)
            return self._channels[key]

    def _new_channel(self, peer: int, role: int, tensor: torch.Tensor) -> GpuChannel:
        group = self._rendezvous
        if peer not in group.members:
            raise InvalidArgumentError(f"the peer is {peer}, but the ranks are 0 to {len(group.members) - 1}")
        members: Sequence[int] = (group.rank, peer) if role == calls.SENDER else (peer, group.rank)
        ends = f"{members[0]}->{members[1]}"
        title = f"{group.title or group.name} {ends}"
        rendezvous = group._replace(name=f"{group.name} gpu {ends}", title=title, members=members, rank=role)
        show_wait = functools.partial(self.host.connect().show_wait, "send" if role == calls.SENDER else "recv")
        channel = GpuChannel(rendezvous._replace(show_wait=show_wait), self._gpu_of(tensor))
        if self._has_left:
            channel.leave(gently=False)
        return channel

    @staticmethod
    def _gpu_of(tensor: torch.Tensor) -> torch.device:
        if not tensor.is_cuda:
            raise InvalidArgumentError(f"the oxccl backend takes CPU and CUDA tensors, and this is on {tensor.device}")
        return tensor.device
