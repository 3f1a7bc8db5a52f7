"""The process group. PyTorch calls its methods from Python and from C++, by these names."""

import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import InvalidArgumentError, InvalidUsageError
from . import calls
from .link import Job
from .links import CPU, Links
from .work import NO_TIMEOUT, Done, Several, Work

Tensors = list[Tensor]

_DONE = Done()


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise InvalidArgumentError(f"the oxccl backend takes one tensor for each rank, and got {len(items)}")
    return items[0]


class ProcessGroup(dist.ProcessGroup):
    """It stands for its own backend too, since PyTorch 2.11 has no way to write one in Python."""

    supports_coalescing = supports_shrinking = supports_splitting = _supports_time_estimate = False

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, name: str) -> None:
        super().__init__(rank, size)
        self._store = store
        self._links = Links(store, rank, size, timeout.total_seconds(), name)
        self._unread = self._links.unread
        self._name, self._description = name, ""
        self._coalesced: list[dist.Work] | None = None

    def _run(self, job: Job, results: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any) -> dist.Work:
        """Without options, as in PyTorch's own groups, a call is asynchronous."""
        self._unread.check()
        first = (results or inputs)[0]
        link = self._links.host if first.is_cpu else self._links.on_gpu(first)
        if opts is None or opts.asyncOp or link.worker.jobs:
            return self._note(link.start(job, results, inputs))
        link.call(job)
        return _DONE

    def _note(self, work: Work, kind: type[Exception] = Exception) -> Work:
        self._unread.watch(work, kind)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> dist.Work:
        listed = [tensors] if isinstance(tensors, Tensor) else tensors
        if not hasattr(opts, "reduceOp"):
            # Callers of the group itself may pass an operator, or nothing.
            op, opts = opts, dist.AllreduceOptions()
            opts.reduceOp = dist.ReduceOp.SUM if op is None else op
        return self._run(lambda comm: calls.all_reduce(comm, listed, opts.reduceOp), listed, (), opts)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> dist.Work:
        tensor = _only(tensors)
        return self._run(lambda comm: calls.reduce(comm, tensor, opts.reduceOp, opts.rootRank), tensors, (), opts)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None, root: int = 0) -> dist.Work:
        if isinstance(tensors, Tensor):
            # Callers of the group itself may pass a tensor and its root.
            tensors, root, opts = [tensors], opts or root, None
        tensor, root = _only(tensors), opts.rootRank if opts else root
        return self._run(lambda comm: calls.broadcast(comm, tensor, root), tensors, (), opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        parts, tensor = _only(outputs), _only(inputs)
        return self._run(lambda comm: calls.all_gather_list(comm, parts, tensor), parts, inputs, opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        """`outputs` has a list for each rank."""

        def job(comm: Any) -> None:
            for tensor, parts in zip(inputs, zip(*outputs, strict=True), strict=True):
                calls.all_gather_list(comm, parts, tensor)

        return self._run(job, [part for parts in outputs for part in parts], inputs, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._run(lambda comm: calls.all_gather(comm, outputs, inputs), outputs, inputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> dist.Work:
        output, parts = _only(outputs), _only(inputs)
        return self._run(
            lambda comm: calls.reduce_scatter_list(comm, output, parts, opts.reduceOp), outputs, parts, opts
        )

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts or dist.ReduceScatterOptions())

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> dist.Work:
        return self._run(lambda comm: calls.reduce_scatter(comm, outputs, inputs, opts.reduceOp), outputs, inputs, opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> dist.Work:
        parts, tensor = _only(outputs) if outputs else [], _only(inputs)
        return self._run(lambda comm: calls.gather_list(comm, parts, tensor, opts.rootRank), parts, inputs, opts)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> dist.Work:
        return self._run(lambda comm: calls.gather(comm, output, tensor, opts.rootRank), [output], [tensor], opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> dist.Work:
        output, parts = _only(outputs), _only(inputs) if inputs else []
        return self._run(lambda comm: calls.scatter_list(comm, output, parts, opts.rootRank), outputs, parts, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._run(lambda comm: calls.all_to_all_list(comm, outputs, inputs), outputs, inputs, opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, rows_in: Sequence[int], rows_out: Sequence[int], opts: Any = None
    ) -> dist.Work:
        splits = list(rows_in), list(rows_out)
        calls.check_rows(self.size(), "output", output, splits[0])
        calls.check_rows(self.size(), "input", tensor, splits[1])
        return self._run(lambda comm: calls.all_to_all(comm, output, tensor, *splits), [output], [tensor], opts)

    # Their names in PyTorch 2.11.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> dist.Work:
        """Like NCCL's, it holds the thread until the rank's work on the GPU is done too."""
        self._unread.check()
        if self._links.gpu is not None:
            self._links.gpu.synchronize()
        host = self._links.host
        if opts is not None and not opts.asyncOp and opts.timeout <= NO_TIMEOUT and not host.worker.jobs:
            host.call(lambda comm: comm.barrier())
            return _DONE
        work = host.start(lambda comm: comm.barrier(), (), ())
        self._unread.watch(work, Exception)
        if opts is not None and not opts.asyncOp:
            work.wait(opts.timeout)
        return work

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self.barrier().wait(timeout)

    def send(self, tensors: Tensors, peer: int, tag: int) -> dist.Work:
        return self._transfer(self._links.send, tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> dist.Work:
        return self._transfer(self._links.recv, tensors, peer, tag)

    def _transfer(self, start: Callable[[Tensor, int, int], Work], tensors: Tensors, peer: int, tag: int) -> Work:
        """A program may leave a transfer unmatched on purpose, so only a mismatch must be read."""
        self._unread.check()
        return self._note(start(_only(tensors), peer, tag), InvalidUsageError)

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        raise InvalidArgumentError("the oxccl backend cannot receive from any rank: name the sender with `src`")

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        parts, self._coalesced = self._coalesced or [], None
        return Several(parts)

    def shutdown(self) -> None:
        self._links.end(patience=None)

    def abort(self) -> None:
        self._links.leave(gently=False)

    def set_timeout(self, timeout: timedelta) -> None:
        warnings.warn("an oxccl group keeps the timeout that it was made with", stacklevel=3)

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    @property
    def _device_types(self) -> list[torch.device]:
        # While PyTorch 2.16 makes a group that has devices, it attaches a recorder that needs a backend in C++.
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        return [CPU, torch.device("cuda")] if torch.cuda.is_available() else [CPU]

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return "oxccl"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
