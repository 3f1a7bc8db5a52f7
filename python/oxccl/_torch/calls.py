"""torch.distributed's calls as the communicator's. Only lists, and tensors that are not contiguous, are copied."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._native import Collectives
from .errors import InvalidArgumentError
from .script import bitwise, copy, joined, scaled

# The ranks of a p2p channel.
SENDER, RECEIVER = 0, 1

_OP = dist.ReduceOp.RedOpType
# By number, since hashing an operator takes as long as a small call.
_NAMES = {int(_OP.SUM): "sum", int(_OP.AVG): "avg", int(_OP.PRODUCT): "prod", int(_OP.MIN): "min", int(_OP.MAX): "max"}
_BITWISE = {_OP.BAND: "and", _OP.BOR: "or", _OP.BXOR: "xor"}


def _strided(tensor: Tensor) -> Tensor:
    if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
        # The result of a functional collective, which has no memory of its own.
        tensor = tensor.trigger_wait()
    if tensor.layout is not torch.strided:
        raise InvalidArgumentError(f"the oxccl backend takes dense tensors, and this one is {tensor.layout}")
    return tensor


def dense(comm: Collectives | None, tensor: Tensor) -> Tensor:
    """The tensor if the communicator can take it, or else a copy for `write_back`."""
    tensor = _strided(tensor)
    if tensor.is_contiguous():
        return tensor
    data = tensor.new_empty(tensor.shape)
    copy(comm, data, tensor)
    return data


def write_back(comm: Collectives | None, tensor: Tensor, data: Tensor) -> None:
    if data is not tensor:
        copy(comm, _strided(tensor), data.view(tensor.shape))


def _operand(comm: Collectives, data: Tensor, op: Any) -> tuple[Tensor, Any]:
    """What to reduce, and with which of the communicator's operators. It has none for a bitwise one."""
    kind = op.op
    name = _NAMES.get(int(kind))
    if name is not None:
        return data, name
    is_float = data.is_floating_point() or data.is_complex()
    if kind == _OP.PREMUL_SUM and is_float:
        return scaled(comm, data, op.__getstate__()[1]), "sum"
    if kind not in _BITWISE or is_float:
        raise InvalidArgumentError(f"there is no {kind.name} of {data.dtype}")
    return data, None


def _reduce_bitwise(comm: Collectives, data: Tensor, op: Any, out: Tensor | None, start: int = 0) -> None:
    """Gathers all ranks' data, and gives `out` the part of the result that begins at element `start`."""
    gathered = data.new_empty((comm.size, data.numel()))
    comm.all_gather(data, gathered)
    if out is not None:
        first, *rest = (part.view(out.shape) for part in gathered[:, start : start + out.numel()])
        copy(comm, out, first)
        for part in rest:
            bitwise(comm, out, part, _BITWISE[op.op])


def _reduce(comm: Collectives, tensor: Tensor, out: Tensor, op: Any, root: int) -> None:
    data, name = _operand(comm, tensor, op)
    if name is None:
        _reduce_bitwise(comm, data, op, out if comm.rank == root else None)
    else:
        comm.reduce(data, out, root=root, op=name)


def _join(comm: Collectives, tensors: Sequence[Tensor]) -> Tensor:
    _sizes(comm, tensors)
    return joined(comm, list(map(_strided, tensors)))


def _sizes(comm: Collectives, tensors: Sequence[Tensor]) -> list[int]:
    if len(tensors) != comm.size:
        raise InvalidArgumentError(f"the list has {len(tensors)} tensors, but the group has {comm.size} ranks")
    return [tensor.numel() for tensor in tensors]


def _spread(comm: Collectives, flat: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        write_back(comm, tensor, part)


def all_reduce(comm: Collectives, tensors: Sequence[Tensor], op: Any) -> None:
    for tensor in tensors:
        out = dense(comm, tensor)
        data, name = _operand(comm, out, op)
        if name is None:
            _reduce_bitwise(comm, data, op, out)
        else:
            comm.all_reduce(data, None if data is out else out, op=name)
        write_back(comm, tensor, out)


def reduce(comm: Collectives, tensor: Tensor, op: Any, root: int) -> None:
    out = dense(comm, tensor)
    _reduce(comm, out, out, op, root)
    write_back(comm, tensor, out)


def broadcast(comm: Collectives, tensor: Tensor, root: int) -> None:
    data = dense(comm, tensor)
    comm.broadcast(data, root=root)
    if comm.rank != root:
        write_back(comm, tensor, data)


def all_gather(comm: Collectives, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    for output, tensor in zip(outputs, inputs, strict=True):
        out = dense(comm, output)
        comm.all_gather(dense(comm, tensor), out)
        write_back(comm, output, out)


def all_gather_list(comm: Collectives, outputs: Sequence[Tensor], tensor: Tensor) -> None:
    sizes = _sizes(comm, outputs)
    flat = outputs[0].new_empty(sum(sizes))
    if len(set(sizes)) == 1:
        comm.all_gather(dense(comm, tensor), flat)
    else:
        parts = flat.split(sizes)
        write_back(comm, parts[comm.rank], dense(comm, tensor))
        for root, part in enumerate(parts):
            comm.broadcast(part, root=root)
    _spread(comm, flat, outputs)


def reduce_scatter(comm: Collectives, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: Any) -> None:
    for output, tensor in zip(outputs, inputs, strict=True):
        out = dense(comm, output)
        data, name = _operand(comm, dense(comm, tensor), op)
        if name is not None:
            comm.reduce_scatter(data, out, op=name)
        elif data.numel() == comm.size * out.numel():
            _reduce_bitwise(comm, data, op, out, comm.rank * out.numel())
        else:
            raise InvalidArgumentError(
                f"reduce_scatter: the input has {data.numel()} elements, not {comm.size} x {out.numel()}"
            )
        write_back(comm, output, out)


def reduce_scatter_list(comm: Collectives, output: Tensor, inputs: Sequence[Tensor], op: Any) -> None:
    if len(set(_sizes(comm, inputs))) == 1:
        return reduce_scatter(comm, [output], [_join(comm, inputs)], op)
    out = dense(comm, output)
    for root, tensor in enumerate(inputs):
        _reduce(comm, dense(comm, tensor), out, op, root)
    return write_back(comm, output, out)


def gather(comm: Collectives, output: Tensor, tensor: Tensor, root: int) -> None:
    out = dense(comm, output)
    comm.gather(dense(comm, tensor), out, root=root)
    write_back(comm, output, out)


def gather_list(comm: Collectives, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
    flat = outputs[0].new_empty(sum(_sizes(comm, outputs))) if outputs else None
    comm.gather(dense(comm, tensor), flat, root=root)
    if flat is not None:
        _spread(comm, flat, outputs)


def scatter_list(comm: Collectives, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
    if len({tensor.numel() for tensor in inputs}) > 1:
        raise InvalidArgumentError("scatter: the tensors differ in size")
    out = dense(comm, output)
    comm.scatter(_join(comm, inputs) if inputs else None, out, root=root)
    write_back(comm, output, out)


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


def all_to_all(comm: Collectives, output: Tensor, tensor: Tensor, rows_in: list[int], rows_out: list[int]) -> None:
    """`rows_in` and `rows_out` split the first dimensions of `output` and of `tensor`, which is even without them."""
    out = dense(comm, output)
    if rows_in or rows_out:
        sent, received = _counts(comm, tensor, rows_out), _counts(comm, output, rows_in)
        comm.all_to_all_v(dense(comm, tensor), out, send_counts=sent, recv_counts=received)
    else:
        comm.all_to_all(dense(comm, tensor), out)
    write_back(comm, output, out)


def _counts(comm: Collectives, tensor: Tensor, rows: list[int]) -> list[int]:
    return [count * tensor.shape[1:].numel() for count in rows or [len(tensor) // comm.size] * comm.size]


def all_to_all_list(comm: Collectives, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    sent, received = _sizes(comm, inputs), _sizes(comm, outputs)
    flat = outputs[0].new_empty(sum(received))
    comm.all_to_all_v(_join(comm, inputs), flat, send_counts=sent, recv_counts=received)
    _spread(comm, flat, outputs)


def send(comm: Collectives, tensor: Tensor) -> None:
    comm.send(dense(comm, tensor), RECEIVER)


def recv(comm: Collectives, tensor: Tensor) -> None:
    data = dense(comm, tensor)
    comm.recv(data, SENDER)
    write_back(comm, tensor, data)
