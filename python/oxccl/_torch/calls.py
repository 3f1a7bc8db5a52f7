"""torch.distributed's calls as the communicator's. Only lists, and tensors that are not contiguous, are copied."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import InvalidArgumentError
from .._native import Collectives, Communicator

# The ranks of a p2p channel.
SENDER, RECEIVER = 0, 1

_OP = dist.ReduceOp.RedOpType
# By number, since hashing an operator takes as long as a small call.
_NAMES = {int(_OP.SUM): "sum", int(_OP.AVG): "avg", int(_OP.PRODUCT): "prod", int(_OP.MIN): "min", int(_OP.MAX): "max"}
_BITWISE = {_OP.BAND: torch.bitwise_and, _OP.BOR: torch.bitwise_or, _OP.BXOR: torch.bitwise_xor}


def dense(tensor: Tensor) -> Tensor:
    """The tensor if the communicator can take it, or else a copy for `write_back`."""
    if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
        # The result of a functional collective, which has no memory of its own.
        tensor = tensor.trigger_wait()
    if tensor.layout is not torch.strided:
        raise InvalidArgumentError(f"the oxccl backend takes dense tensors, and this one is {tensor.layout}")
    return tensor if tensor.is_contiguous() else tensor.detach().contiguous()


def write_back(tensor: Tensor, data: Tensor) -> None:
    if data is not tensor:
        tensor.data.copy_(data.view(tensor.shape))


def _operand(comm: Communicator, data: Tensor, op: Any) -> tuple[Tensor, Any]:
    """What to reduce, and with which of the communicator's operators, to get the result of `op`."""
    kind = op.op
    name = _NAMES.get(int(kind))
    if name is not None:
        return data, name
    if kind == _OP.PREMUL_SUM:
        return (data.detach() * op.__getstate__()[1]).to(data.dtype), "sum"
    if data.is_floating_point():
        raise InvalidArgumentError(f"there is no {kind.name} of {data.dtype}")
    # All ranks work out the whole result, and the maximum of equal values then delivers it.
    gathered = data.new_empty((comm.size, *data.shape))
    comm.all_gather(data, gathered)
    return functools.reduce(_BITWISE[kind], gathered.unbind()), "max"


def _join(comm: Communicator, tensors: Sequence[Tensor]) -> Tensor:
    _sizes(comm, tensors)
    return torch.cat([dense(tensor).detach().view(-1) for tensor in tensors])


def _sizes(comm: Communicator, tensors: Sequence[Tensor]) -> list[int]:
    if len(tensors) != comm.size:
        raise InvalidArgumentError(f"the list has {len(tensors)} tensors, but the group has {comm.size} ranks")
    return [tensor.numel() for tensor in tensors]


def _spread(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        write_back(tensor, part)


def all_reduce(comm: Communicator, tensors: Sequence[Tensor], op: Any) -> None:
    for tensor in tensors:
        out = dense(tensor)
        data, name = _operand(comm, out, op)
        comm.all_reduce(data, None if data is out else out, op=name)
        write_back(tensor, out)


def reduce(comm: Communicator, tensor: Tensor, op: Any, root: int) -> None:
    out = dense(tensor)
    data, name = _operand(comm, out, op)
    comm.reduce(data, out, root=root, op=name)
    write_back(tensor, out)


def broadcast(comm: Communicator, tensor: Tensor, root: int) -> None:
    data = dense(tensor)
    comm.broadcast(data, root=root)
    if comm.rank != root:
        write_back(tensor, data)


def all_gather(comm: Communicator, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    for output, tensor in zip(outputs, inputs, strict=True):
        out = dense(output)
        comm.all_gather(dense(tensor), out)
        write_back(output, out)


def all_gather_list(comm: Communicator, outputs: Sequence[Tensor], tensor: Tensor) -> None:
    sizes = _sizes(comm, outputs)
    flat = outputs[0].new_empty(sum(sizes))
    if len(set(sizes)) == 1:
        comm.all_gather(dense(tensor), flat)
    else:
        parts = flat.split(sizes)
        write_back(parts[comm.rank], dense(tensor).detach())
        for root, part in enumerate(parts):
            comm.broadcast(part, root=root)
    _spread(flat, outputs)


def reduce_scatter(comm: Communicator, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: Any) -> None:
    for output, tensor in zip(outputs, inputs, strict=True):
        out = dense(output)
        data, name = _operand(comm, dense(tensor), op)
        comm.reduce_scatter(data, out, op=name)
        write_back(output, out)


def reduce_scatter_list(comm: Communicator, output: Tensor, inputs: Sequence[Tensor], op: Any) -> None:
    if len(set(_sizes(comm, inputs))) == 1:
        return reduce_scatter(comm, [output], [_join(comm, inputs)], op)
    out = dense(output)
    for root, tensor in enumerate(inputs):
        data, name = _operand(comm, dense(tensor), op)
        comm.reduce(data, out, root=root, op=name)
    return write_back(output, out)


def gather(comm: Communicator, output: Tensor, tensor: Tensor, root: int) -> None:
    out = dense(output)
    comm.gather(dense(tensor), out, root=root)
    write_back(output, out)


def gather_list(comm: Communicator, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
    flat = outputs[0].new_empty(sum(_sizes(comm, outputs))) if outputs else None
    comm.gather(dense(tensor), flat, root=root)
    if flat is not None:
        _spread(flat, outputs)


def scatter_list(comm: Communicator, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
    if len({tensor.numel() for tensor in inputs}) > 1:
        raise InvalidArgumentError("scatter: the tensors differ in size")
    out = dense(output)
    comm.scatter(_join(comm, inputs) if inputs else None, out, root=root)
    write_back(output, out)


def check_rows(size: int, name: str, tensor: Tensor, rows: list[int]) -> None:
    """An all-to-all splits the first dimension, so a part is whole rows."""
    if tensor.dim() == 0:
        raise InvalidArgumentError(f"all_to_all_single: the {name} has no dimension to split")
    if rows and (len(rows) != size or min(rows) < 0 or sum(rows) != len(tensor)):
        raise InvalidArgumentError(
            f"all_to_all_single: {rows} does not split the {name}'s {len(tensor)} rows among {size} ranks"
        )
    if not rows and len(tensor) % size:
        raise InvalidArgumentError(
            f"all_to_all_single: the {name}'s {len(tensor)} rows do not divide evenly among {size} ranks"
        )


def all_to_all(comm: Communicator, output: Tensor, tensor: Tensor, rows_in: list[int], rows_out: list[int]) -> None:
    """`rows_in` and `rows_out` split the first dimensions of `output` and of `tensor`, which is even without them."""
    out = dense(output)
    if rows_in or rows_out:
        sent, received = _counts(comm, tensor, rows_out), _counts(comm, output, rows_in)
        comm.all_to_all_v(dense(tensor), out, send_counts=sent, recv_counts=received)
    else:
        comm.all_to_all(dense(tensor), out)
    write_back(output, out)


def _counts(comm: Communicator, tensor: Tensor, rows: list[int]) -> list[int]:
    return [count * tensor.shape[1:].numel() for count in rows or [len(tensor) // comm.size] * comm.size]


def all_to_all_list(comm: Communicator, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    sent, received = _sizes(comm, inputs), _sizes(comm, outputs)
    flat = outputs[0].new_empty(sum(received))
    comm.all_to_all_v(_join(comm, inputs), flat, send_counts=sent, recv_counts=received)
    _spread(flat, outputs)


def send(comm: Collectives, tensor: Tensor) -> None:
    comm.send(dense(tensor), RECEIVER)


def recv(comm: Collectives, tensor: Tensor) -> None:
    data = dense(tensor)
    comm.recv(data, SENDER)
    write_back(tensor, data)
