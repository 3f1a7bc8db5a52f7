"""The process group. PyTorch calls its methods from Python and from C++, by these names."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler

from .._errors import Error, InvalidUsageError
from .._native import Communicator
from . import calls, patches, profiling, recorder, shapes, sparse
from .barrier import RollCall
from .cpu import CPU
from .errors import InvalidArgumentError, translate
from .link import labelled
from .links import Links
from .work import NO_TIMEOUT, Done, Several, Work

Job = Callable[[Any], None]
Tensors = list[Tensor]

_DONE = Done()


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise InvalidArgumentError(f"the oxccl backend takes one tensor for each rank, and got {len(items)}")
    return items[0]


class ProcessGroup(dist.ProcessGroup):
    """It stands for its own backend too, since PyTorch 2.11 has no way to write one in Python."""

    supports_coalescing = _supports_time_estimate = False
    supports_splitting = supports_shrinking = True
    options = None

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        global_ranks: Sequence[int],
        timeout: timedelta,
        name: str,
        comm: Communicator | None = None,
    ) -> None:
        super().__init__(rank, len(global_ranks))
        self._store, self._global_ranks = store, global_ranks
        self._links = Links(store, rank, global_ranks, timeout.total_seconds(), name, comm)
        self._unread = self._links.unread
        self._roll_call = RollCall(self._links.store, rank, global_ranks, self._links.host.check)
        patches.allow_monitored_barrier(ProcessGroup)
        self._name, self._description = name, ""
        self._coalesced: list[dist.Work] | None = None
        self._sequence_number = self._splits = 0
        self._is_child = False
        self._compares_shapes = dist.get_debug_level() == dist.DebugLevel.DETAIL
        self._track: recorder.Track | None = None
        if recorder.capacity():
            self._track = recorder.Track(self, global_ranks, self._links.store, self._links.host.check)
            self._links.tell_of_gpu_errors(self._track.note_error)
        self._is_observed = self._compares_shapes or self._track is not None

    def _run(self, name: str, job: Job, results: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any) -> dist.Work:
        """Makes the collective that users know as `name`."""
        self._unread.check()
        self._sequence_number += 1
        job = labelled(name, job)
        if self._is_observed or profiler._is_profiler_enabled:
            return self._observe(name, functools.partial(self._issue, job, results, inputs, opts), results, inputs)
        return self._issue(job, results, inputs, opts)

    def _issue(self, job: Job, results: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any) -> dist.Work:
        """Without options, as in PyTorch's own groups, a call is asynchronous."""
        tensors = results or inputs
        is_on_host = not tensors or tensors[0].is_cpu or tensors[0].is_sparse
        link = self._links.host if is_on_host else self._links.on_gpu(tensors[0])
        if opts is None or opts.asyncOp or (link.worker.jobs and link.is_busy()):
            return self._note(link.start(job, results, inputs))
        link.call(job)
        return _DONE

    def _observe(
        self,
        name: str,
        issue: Callable[[], dist.Work],
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        peer: int | None = None,
    ) -> dist.Work:
        """Makes a call under those of the flight recorder, the profiler and the check of shapes that are on."""
        number = self._sequence_number
        observers: list[recorder.Entry | profiling.Event] = []
        if self._track is not None:
            observers.append(self._track.begin(name, number, results, inputs, peer, self._links.timeout))
        if profiler._is_profiler_enabled:
            observers.append(profiling.Event(name, inputs or results))
        try:
            if self._compares_shapes and name not in ("send", "recv"):
                shapes.compare(self._links.host, self._title, number, name, results, inputs)
            work = issue()
        except BaseException as error:
            for observer in observers:
                observer.end(error)
            raise
        for observer in observers:
            observer.follow(work)
        return work

    def _note(self, work: Work, kind: type[Exception] = Exception) -> Work:
        work.sequence_number = self._sequence_number
        self._unread.watch(work, kind)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None, name: str = "all_reduce") -> dist.Work:
        listed = [tensors] if isinstance(tensors, Tensor) else tensors
        if not hasattr(opts, "reduceOp"):
            # Callers of the group itself may pass an operator, or nothing.
            op, opts = opts, dist.AllreduceOptions()
            opts.reduceOp = dist.ReduceOp.SUM if op is None else op
        op = opts.reduceOp
        if listed[0].is_sparse:
            tensor = _only(listed)
            return self._run(name, lambda script: sparse.all_reduce(script, tensor, op, self), listed, (), None)
        return self._run(name, lambda comm: calls.all_reduce(comm, listed, op), listed, (), opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        return self.allreduce(tensors, opts, "all_reduce_coalesced")

    def reduce(self, tensors: Tensors, opts: Any) -> dist.Work:
        tensor = _only(tensors)
        return self._run(
            "reduce", lambda comm: calls.reduce(comm, tensor, opts.reduceOp, opts.rootRank), tensors, (), opts
        )

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None, root: int = 0) -> dist.Work:
        if isinstance(tensors, Tensor):
            # Callers of the group itself may pass a tensor and its root.
            tensors, root, opts = [tensors], opts or root, None
        tensor, root = _only(tensors), opts.rootRank if opts else root
        return self._run("broadcast", lambda comm: calls.broadcast(comm, tensor, root), tensors, (), opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        parts, tensor = _only(outputs), _only(inputs)
        return self._run("all_gather", lambda comm: calls.all_gather_list(comm, parts, tensor), parts, inputs, opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        """`outputs` has a list for each rank."""

        def job(comm: Any) -> None:
            for tensor, parts in zip(inputs, zip(*outputs, strict=True), strict=True):
                calls.all_gather_list(comm, parts, tensor)

        return self._run("all_gather_coalesced", job, [part for parts in outputs for part in parts], inputs, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._run(
            "all_gather_single", lambda comm: calls.all_gather(comm, outputs, inputs), outputs, inputs, opts
        )

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> dist.Work:
        output, parts = _only(outputs), _only(inputs)
        return self._run(
            "reduce_scatter",
            lambda comm: calls.reduce_scatter_list(comm, output, parts, opts.reduceOp),
            outputs,
            parts,
            opts,
        )

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts or dist.ReduceScatterOptions())

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> dist.Work:
        return self._run(
            "reduce_scatter_single",
            lambda comm: calls.reduce_scatter(comm, outputs, inputs, opts.reduceOp),
            outputs,
            inputs,
            opts,
        )

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> dist.Work:
        parts, tensor = _only(outputs) if outputs else [], _only(inputs)
        return self._run(
            "gather", lambda comm: calls.gather_list(comm, parts, tensor, opts.rootRank), parts, inputs, opts
        )

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> dist.Work:
        return self._run(
            "gather_single", lambda comm: calls.gather(comm, output, tensor, opts.rootRank), [output], [tensor], opts
        )

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> dist.Work:
        output, parts = _only(outputs), _only(inputs) if inputs else []
        return self._run(
            "scatter", lambda comm: calls.scatter_list(comm, output, parts, opts.rootRank), outputs, parts, opts
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._run("all_to_all", lambda comm: calls.all_to_all_list(comm, outputs, inputs), outputs, inputs, opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, rows_in: Sequence[int], rows_out: Sequence[int], opts: Any = None
    ) -> dist.Work:
        splits = list(rows_in), list(rows_out)
        calls.check_rows(self.size(), "output", output, splits[0])
        calls.check_rows(self.size(), "input", tensor, splits[1])
        return self._run(
            "all_to_all_single", lambda comm: calls.all_to_all(comm, output, tensor, *splits), [output], [tensor], opts
        )

    # Their names in PyTorch 2.11.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> dist.Work:
        """Like NCCL's, it holds the thread until the rank's work on the GPU is done too."""
        if self._links.gpu is not None:
            self._unread.check()
            self._links.gpu.synchronize()
        limit = NO_TIMEOUT if opts is None or opts.asyncOp else opts.timeout
        if limit <= NO_TIMEOUT:
            return self._run("barrier", lambda comm: comm.barrier(), (), (), opts)
        work = self._run("barrier", lambda comm: comm.barrier(), (), (), None)
        work.wait(limit)
        return work

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self._unread.check()
        seconds = self._links.timeout if timeout is None else timeout.total_seconds()
        try:
            self._roll_call.attend(self._title, seconds, wait_all_ranks)
        except Error as error:
            if self._track is not None:
                self._track.note_error(error)
            raise
        # The rank that serves the store must not exit while others still read it.
        self.barrier().wait()

    def send(self, tensors: Tensors, peer: int, tag: int) -> dist.Work:
        return self._transfer("send", self._links.send, tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int | None, tag: int) -> dist.Work:
        return self._transfer("recv", self._links.recv, tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        return self.recv(tensors, None, tag)

    def _transfer(
        self, name: str, start: Callable[..., Work], tensors: Tensors, peer: int | None, tag: int
    ) -> dist.Work:
        def issue() -> Work:
            # A program may leave a transfer unmatched on purpose, so only a mismatch must be read.
            return self._note(start(_only(tensors), peer, tag), InvalidUsageError)

        self._unread.check()
        if self._is_observed or profiler._is_profiler_enabled:
            return self._observe(name, issue, tensors, (), peer)
        return issue()

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "ProcessGroup | None":
        """With all ranks: makes a group of `ranks`, in that order. A rank that is not among them gets None."""
        ranks = list(ranks)
        if not ranks or len(set(ranks).intersection(range(self.size()))) != len(ranks):
            raise InvalidArgumentError(f"split_group: {ranks} are not different ranks from 0 to {self.size() - 1}")
        self._splits += 1
        if self.rank() not in ranks:
            return None
        name = group_name or f"{self._name}:split:{self._splits}:{ranks}"
        timeout = timeout or timedelta(seconds=self._links.timeout)
        child = self._child(ranks, timeout, name)
        child.setGroupDesc(group_desc or f"{self._description}:split:{self._splits}")
        return child

    def shrink(self, excluded: Sequence[int], flags: int = 0, opts: Any = None) -> "ProcessGroup":
        """With all ranks but the excluded. It needs neither the store nor a group that still works."""
        name = f"{self._name}:shrunk"
        try:
            comm = self._links.host.connect().shrink(excluded, name=f"torch {name}")
        except Error as error:
            raise translate(error) from None
        survivors = [rank for rank in range(self.size()) if rank not in excluded]
        comm.set_timeout(self._links.timeout)
        child = self._child(survivors, timedelta(seconds=self._links.timeout), name, comm)
        if flags == dist.distributed_c10d.SHRINK_ABORT:
            self.abort()
        patches.keep_shrunk_groups_whole(ProcessGroup)
        return child

    def _child(
        self, ranks: list[int], timeout: timedelta, name: str, comm: Communicator | None = None
    ) -> "ProcessGroup":
        store, global_ranks = dist.PrefixStore(name, self._links.store), [self._global_ranks[rank] for rank in ranks]
        child = ProcessGroup(store, ranks.index(self.rank()), global_ranks, timeout, name, comm)
        child.bound_device_id, child._is_child = self.bound_device_id, True
        return child

    def eager_connect_single_device(self, device: torch.device) -> None:
        """PyTorch splits only a group that has a device, and tells a group in Python of its device only here."""
        self.bound_device_id = device
        patches.make_new_groups_without_splitting(ProcessGroup)

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence_number

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from zero, so they have nothing to agree on."""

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
        self._links.set_timeout(timeout.total_seconds())

    _set_default_timeout = set_timeout

    def _get_backend(self, device: torch.device) -> Any:
        return self

    get_backend = _get_backend

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    @property
    def _device_types(self) -> list[torch.device]:
        # While PyTorch 2.16 makes a group that has devices, it attaches a recorder that needs a backend in C++.
        if not self._is_child and self not in dist.distributed_c10d._world.pg_map:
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
        self._renamed()

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        self._renamed()

    def _renamed(self) -> None:
        self._links.rename(self._title)
        if self._track is not None:
            self._track.names = self._name, self._description

    @property
    def _title(self) -> str:
        """What messages call the group."""
        return self._name if self._description in ("", "undefined") else self._description
