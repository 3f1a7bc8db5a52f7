"""The allreduce of sparse tensors. Every rank gets all ranks' entries, and adds them up in the same order."""

import json
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import InvalidArgumentError, InvalidUsageError
from .script import Script

# A rank's bytes are a line that describes its tensor, its values and its indices, each aligned for any type.
ALIGNMENT = 16


def all_reduce(script: Script, tensor: Tensor, op: Any) -> None:
    """A tensor on a GPU goes through host memory."""
    if op.op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
        raise InvalidArgumentError(f"sparse tensors can be reduced with SUM and AVG, and not with {op.op.name}")
    if op.op == dist.ReduceOp.AVG and not (tensor.is_floating_point() or tensor.is_complex()):
        raise InvalidArgumentError(f"there is no AVG of sparse {tensor.dtype}")
    own = tensor.detach().coalesce().cpu()
    kind = f"{own.dtype}{list(own.shape)} with {own.sparse_dim()} sparse dimensions"
    line = torch.frombuffer(bytearray(f"{json.dumps([kind, own._nnz()])}\n", "ascii"), dtype=torch.uint8)
    script.has_read = True
    script.all_gather_bytes(torch.cat([_padded(part) for part in (line, own.values(), own.indices())]))

    def add_up() -> None:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            entries = [_unpack(part, own, kind, rank) for rank, part in enumerate(script.outcome.take())]
            indices, values = torch.cat([it[0] for it in entries], 1), torch.cat([it[1] for it in entries])
            total = torch.sparse_coo_tensor(indices, values, own.shape, device="cpu", check_invariants=False).coalesce()
            tensor.copy_((total / script.size if op.op == dist.ReduceOp.AVG else total).to(tensor.device))
            if tensor.is_cuda:
                torch.cuda.current_stream(tensor.device).synchronize()

    script.last_steps.append(add_up)


def _padded(tensor: Tensor) -> Tensor:
    data = tensor.new_empty(tensor.numel()).copy_(tensor.reshape(-1)).view(torch.uint8)
    return torch.nn.functional.pad(data, (0, -len(data) % ALIGNMENT))


def _unpack(part: bytearray, own: Tensor, own_kind: str, rank: int) -> tuple[Tensor, Tensor]:
    """A rank's indices and values."""
    end = part.index(b"\n") + 1
    kind, count = json.loads(part[:end])
    if kind != own_kind:
        raise InvalidUsageError(f"all_reduce: rank {rank} has a sparse {kind}, but this rank has {own_kind}", [rank])
    data, tensors = torch.frombuffer(part, dtype=torch.uint8), []
    for dtype, shape in [(own.dtype, (count, *own.values().shape[1:])), (torch.int64, (own.sparse_dim(), count))]:
        start = end + -end % ALIGNMENT
        end = start + torch.Size(shape).numel() * dtype.itemsize
        tensors.append(data[start:end].view(dtype).view(shape))
    return tensors[1], tensors[0]
