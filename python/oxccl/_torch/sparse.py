"""The allreduce of sparse tensors. Every rank gets all ranks' entries, and adds them up in the same order."""

import json
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._native import Outcome
from .errors import InvalidArgumentError, InvalidUsageError
from .script import Script

# A rank's head is its length, a line that describes its tensor, its values and its indices, each aligned for any type.
# If the tensor still awaits the result of an earlier call, the head has no entries. All ranks' heads of that call
# follow it then, and those of any calls that they await in turn.
ALIGNMENT = 16

# By the ids of a group and of a tensor that awaits a result there: the last such call, and whether it takes the mean.
_unwritten: dict[tuple[int, int], tuple[Outcome, bool]] = {}
_noting = threading.Lock()


def all_reduce(script: Script, tensor: Tensor, op: Any, group: object) -> None:
    """A tensor on a GPU goes through host memory."""
    if op.op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
        raise InvalidArgumentError(f"sparse tensors can be reduced with SUM and AVG, and not with {op.op.name}")
    if op.op == dist.ReduceOp.AVG and not (tensor.is_floating_point() or tensor.is_complex()):
        raise InvalidArgumentError(f"there is no AVG of sparse {tensor.dtype}")
    key, call = (id(group), id(tensor)), (script.outcome, op.op == dist.ReduceOp.AVG)
    with _noting:
        kind = _Kind(tensor.dtype, tensor.shape, tensor.sparse_dim())
        if key in _unwritten:
            earlier, is_mean = _unwritten[key]
            script.all_gather_bytes(_head(kind, None, is_mean), earlier)
        else:
            own = tensor.detach().coalesce().cpu()
            script.all_gather_bytes(_head(kind, own._nnz(), False, own.values(), own.indices()))
        _unwritten[key] = call

    def write() -> None:
        try:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                total = _add_up(script.outcome.take(), kind)
                total = (total / script.size if call[1] else total).to(tensor.device)
                with _noting:
                    tensor.copy_(total)
                if tensor.is_cuda:
                    torch.cuda.current_stream(tensor.device).synchronize()
        finally:
            with _noting:
                if _unwritten[key] is call:
                    del _unwritten[key]

    script.last_step = write


class _Kind(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    sparse_dim: int

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)} with {self.sparse_dim} sparse dimensions"


def _head(kind: _Kind, count: int | None, is_mean: bool, *entries: Tensor) -> Tensor:
    line = bytearray(8) + f"{json.dumps([str(kind), count, is_mean])}\n".encode()
    head = torch.cat([_padded(part) for part in (torch.frombuffer(line, dtype=torch.uint8), *entries)])
    head[:8] = torch.tensor(list(len(head).to_bytes(8, "little")), device="cpu")
    return head


def _padded(tensor: Tensor) -> Tensor:
    data = tensor.new_empty(tensor.numel()).copy_(tensor.reshape(-1)).view(torch.uint8)
    return torch.nn.functional.pad(data, (0, -len(data) % ALIGNMENT))


def _split_heads(part: bytearray) -> list[bytearray]:
    heads, end = [], 0
    while (start := end) < len(part):
        end += int.from_bytes(part[start : start + 8], "little")
        heads.append(part[start:end])
    return heads


def _add_up(parts: Sequence[bytearray], kind: _Kind) -> Tensor:
    size, split = len(parts), list(map(_split_heads, parts))
    heads, total = [it[0] for it in split] + max(split, key=len)[1:], None
    for first in reversed(range(0, len(heads), size)):
        entries = [_unpack(heads[first + rank], kind, rank, size, total) for rank in range(size)]
        indices, values = torch.cat([it[0] for it in entries], 1), torch.cat([it[1] for it in entries])
        total = torch.sparse_coo_tensor(indices, values, kind.shape, device="cpu", check_invariants=False).coalesce()
    return total


def _unpack(part: bytearray, kind: _Kind, rank: int, size: int, earlier: Any) -> tuple[Tensor, Tensor]:
    """A rank's indices and values. `earlier` is the sum of the call before."""
    end = part.index(b"\n", 8) + 1
    theirs, count, is_mean = json.loads(part[8:end])
    if theirs != str(kind):
        raise InvalidUsageError(f"all_reduce: rank {rank} has a sparse {theirs}, but this rank has {kind}", [rank])
    if count is None:
        return earlier.indices(), earlier.values() / size if is_mean else earlier.values()
    data, tensors = torch.frombuffer(part, dtype=torch.uint8), []
    for dtype, shape in [
        (kind.dtype, (count, *kind.shape[kind.sparse_dim :])),
        (torch.int64, (kind.sparse_dim, count)),
    ]:
        start = end + -end % ALIGNMENT
        end = start + torch.Size(shape).numel() * dtype.itemsize
        tensors.append(data[start:end].view(dtype).view(shape))
    return tensors[1], tensors[0]
