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

# A rank's bytes are a line that describes its tensor, its values and its indices, each aligned for any type. If the
# tensor still awaits the result of an earlier call, all ranks' bytes for that call follow the line instead.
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
            script.all_gather_bytes(_line(kind, None, is_mean), earlier)
        else:
            own = tensor.detach().coalesce().cpu()
            line = _line(kind, own._nnz(), False)
            script.all_gather_bytes(torch.cat([line, _padded(own.values()), _padded(own.indices())]))
        _unwritten[key] = call

    def write() -> None:
        try:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                total = _add_up(script.outcome.take(), kind, call[1]).to(tensor.device)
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


def _line(kind: _Kind, count: int | None, is_mean: bool) -> Tensor:
    text = f"{json.dumps([str(kind), count, is_mean])}\n"
    return _padded(torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8))


def _padded(tensor: Tensor) -> Tensor:
    data = tensor.new_empty(tensor.numel()).copy_(tensor.reshape(-1)).view(torch.uint8)
    return torch.nn.functional.pad(data, (0, -len(data) % ALIGNMENT))


def _add_up(parts: Sequence[bytearray], kind: _Kind, is_mean: bool) -> Tensor:
    entries = [_unpack(part, kind, rank) for rank, part in enumerate(parts)]
    indices, values = torch.cat([it[0] for it in entries], 1), torch.cat([it[1] for it in entries])
    total = torch.sparse_coo_tensor(indices, values, kind.shape, device="cpu", check_invariants=False).coalesce()
    return total / len(parts) if is_mean else total


def _unpack(part: bytearray, kind: _Kind, rank: int) -> tuple[Tensor, Tensor]:
    """A rank's indices and values."""
    end = part.index(b"\n") + 1
    theirs, count, is_mean = json.loads(part[:end])
    if theirs != str(kind):
        raise InvalidUsageError(f"all_reduce: rank {rank} has a sparse {theirs}, but this rank has {kind}", [rank])
    if count is None:
        end, earlier = end + -end % ALIGNMENT, []
        while end < len(part):
            start = end + ALIGNMENT
            end = start + int.from_bytes(part[end:start], "little")
            earlier.append(part[start:end])
        total = _add_up(earlier, kind, is_mean).coalesce()
        return total.indices(), total.values()
    data, tensors = torch.frombuffer(part, dtype=torch.uint8), []
    for dtype, shape in [
        (kind.dtype, (count, *kind.shape[kind.sparse_dim :])),
        (torch.int64, (kind.sparse_dim, count)),
    ]:
        start = end + -end % ALIGNMENT
        end = start + torch.Size(shape).numel() * dtype.itemsize
        tensors.append(data[start:end].view(dtype).view(shape))
    return tensors[1], tensors[0]
