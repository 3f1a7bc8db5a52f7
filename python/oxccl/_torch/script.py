"""An asynchronous call on the CPU, and the work on tensors that goes with a call, which needs no GIL there."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import _native
from .errors import InvalidArgumentError


class Script(_native.Script):
    """It takes a communicator's place in a job. Its calls run later, on a thread that never takes the GIL."""

    def __init__(self, _comm: _native.Communicator) -> None:
        # What Python makes of the outcome. No call may depend on it.
        self.last_step: Callable[[], object] | None = None

    def finish(self) -> None:
        """Waits for the calls, and takes the last step."""
        step, self.last_step = self.last_step, None
        if step is not None:
            step()
        elif not self.outcome.wait():
            self.outcome.take()


def copy(comm: _native.Collectives | None, out: Tensor, tensor: Tensor) -> None:
    """Copies between tensors of one shape, in turn with the job's calls."""
    if any(it.is_conj() or it.is_neg() for it in (out, tensor)):
        raise InvalidArgumentError("the tensor is a conjugate or negative view: use resolve_conj() or resolve_neg()")
    if isinstance(comm, Script):
        comm.copy(out.detach(), tensor.detach())
    else:
        out.data.copy_(tensor.detach())


def bitwise(comm: _native.Collectives, out: Tensor, tensor: Tensor, op: str) -> None:
    """Combines `tensor` into `out`, in turn with the job's calls."""
    if isinstance(comm, Script):
        comm.bitwise(out, tensor, op)
    else:
        getattr(out.data, f"bitwise_{op}_")(tensor)


def scaled(comm: _native.Collectives, tensor: Tensor, factor: float | Tensor) -> Tensor:
    """A new tensor, which has the product in turn with the job's calls."""
    if not isinstance(comm, Script):
        return (tensor.detach() * (float(factor) if tensor.is_cpu else factor)).to(tensor.dtype)
    product = tensor.new_empty(tensor.shape)
    comm.copy(product, tensor.detach())
    comm.scale(product, float(factor))
    return product


def joined(comm: _native.Collectives, tensors: list[Tensor]) -> Tensor:
    """A new tensor, which has their elements end to end in turn with the job's calls."""
    if not isinstance(comm, Script):
        return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
    sizes = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_empty(sum(sizes))
    for part, tensor in zip(flat.split(sizes), tensors, strict=True):
        copy(comm, part.view(tensor.shape), tensor)
    return flat
