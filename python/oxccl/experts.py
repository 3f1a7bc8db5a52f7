"""Dispatch to the experts of a mixture and combine, on PyTorch's tensors and with autograd."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from ._errors import InvalidArgumentError
from ._native import Communicator, unique_id

__all__ = ["Dispatched", "Experts", "communicator_of"]

Layout = Literal["expert-major", "rank-major", "flat"]

SCALE_GROUP = 128


def communicator_of(group: dist.ProcessGroup | None = None, *, device: object = None) -> Communicator:
    """With all ranks of a PyTorch group of any backend: their communicator, by default on the current GPU."""
    group = dist.group.WORLD if group is None else group
    if device is None:
        device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
    ids = [unique_id() if group.rank() == 0 else b""]
    dist.broadcast_object_list(ids, group=group, group_src=0)
    return Communicator(ids[0], group.rank(), group.size(), device=device, name="experts")


@dataclass(frozen=True)
class Dispatched:
    """What a rank has received. Rows are in the order of their senders, and then of their tokens."""

    layout: Layout
    rows: Tensor
    """[local experts, room, hidden], [ranks, room, hidden] or [room, hidden]."""
    scales: Tensor | None
    """Of FP8 rows: one for each 128 channels."""
    counts: Tensor
    """The rows of each local expert in the expert-major layout, and otherwise those from each rank."""
    ids: Tensor | None
    """Except in the expert-major layout: each row's ids among the local experts, or -1."""
    weights: Tensor | None
    """Likewise, if the dispatch had weights: those for the local experts, or 0."""
    sources: Tensor
    """Each row's sender times `max_tokens`, plus its token there. It is undefined for a row that has no token."""
    route: Tensor
    sent_ids: Tensor

    def used(self) -> Tensor:
        """Whether each row has a token."""
        counts = self.counts.sum() if self.layout == "flat" else self.counts[:, None]
        return torch.arange(self.rows.shape[-2], device=counts.device) < counts

    def without_rows(self) -> "Dispatched":
        """All that a combine needs, which keeps no received tokens alive."""
        return replace(self, rows=torch.empty(self.rows.shape, device="meta"), scales=None, ids=None, weights=None)


class Experts:
    """One rank's way to `experts` experts, of which each rank has an equal run. All ranks make and call it together.

    On a GPU, calls go to the current stream. Only a flat dispatch without `room` waits for the GPU, so all others can
    be captured in a graph.
    """

    def __init__(
        self,
        comm: Communicator,
        *,
        experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        device: object = None,
    ) -> None:
        self._buffer = comm.expert_buffer(
            experts=experts, top_k=top_k, hidden=hidden, max_tokens=max_tokens, dtype=dtype, device=device
        )
        self.comm, self.dtype, self.local_experts = comm, dtype, experts // comm.size
        self.top_k, self.hidden, self.max_tokens = top_k, hidden, max_tokens
        place = torch.device(comm.device if device is None else device)  # type: ignore[arg-type, unused-ignore]
        is_mi300 = place.type == "cuda" and torch.version.hip and "gfx942" in _architecture(place)
        self.fp8_dtype = torch.float8_e4m3fnuz if is_mi300 else torch.float8_e4m3fn
        self._has_sent = False

    def dispatch(
        self,
        tokens: Tensor | tuple[Tensor, Tensor],
        ids: Tensor,
        weights: Tensor | None = None,
        *,
        layout: Layout = "expert-major",
        room: int | None = None,
        fp8: bool = False,
        round_scales: bool = False,
        scales_by_column: bool = False,
        send_only: bool = False,
    ) -> Dispatched:
        """Sends each of the [n, hidden] `tokens` to the ranks of its [n, top_k] `ids`, where -1 is no expert.

        `tokens` may be FP8 with its scales, and `fp8` quantizes on the way. `weights` travel with the tokens in the
        rank-major and flat layouts. `room` is the rows in each matrix. By default that is enough for any routing, and
        in the flat layout exactly what comes. With `send_only`, the result is not valid until `receive`.
        """
        self.receive()
        rows, scales = tokens if isinstance(tokens, tuple) else (tokens, None)
        self._check_shape("tokens", rows, (*rows.shape[:1], self.hidden))
        self._check_shape("ids", ids, (len(rows), self.top_k))
        if ids.is_floating_point():
            raise InvalidArgumentError(f"dispatch: `ids` holds {ids.dtype}, not integers")
        if weights is not None and layout == "expert-major":
            raise InvalidArgumentError("dispatch: in the expert-major layout, `weights` go to the combine")
        # A backward pass sends by these ids again, and the caller may have refilled its own by then.
        ids = ids.to(torch.int64, copy=torch.is_grad_enabled()).contiguous()
        weights = None if weights is None else weights.float()
        is_fp8, is_tracked = fp8 or scales is not None, _is_tracked(rows, weights)
        if is_tracked and (is_fp8 or send_only):
            raise InvalidArgumentError("dispatch: autograd works with neither FP8 nor `send_only`")
        if room is None:
            room = self._room(layout, ids)
        # Autograd multiplies the rows without a token by zero, which NaN would survive.
        got = self._allocate(layout, room, ids, weights is not None, is_fp8, scales_by_column, is_tracked)

        def run() -> None:
            self._buffer.dispatch(
                layout,
                input=_plain(rows),
                scales=None if scales is None else _plain(scales),
                ids=ids,
                weights=None if weights is None else _plain(weights),
                output=got.rows,
                output_scales=got.scales.mT if got.scales is not None and scales_by_column else got.scales,
                output_ids=got.ids,
                output_weights=got.weights,
                sources=got.sources,
                counts=got.counts,
                route=got.route,
                round_scales=round_scales,
                scales_by_column=scales_by_column,
                send_only=send_only,
            )
            self._has_sent = send_only

        if not is_tracked:
            run()
            return got
        tracked_rows, tracked_weights = _Dispatch.apply(rows, weights, self, got, run)
        return replace(got, rows=tracked_rows, weights=tracked_weights)

    def combine(
        self,
        rows: Tensor,
        dispatched: Dispatched,
        weights: Tensor | None = None,
        *,
        out: Tensor | None = None,
        send_only: bool = False,
    ) -> Tensor:
        """Returns `rows`, which are shaped as `dispatched.rows`, to their tokens' ranks, and gives each token's sum.

        In the expert-major layout, each row is multiplied by its id's entry in `weights`.
        """
        self.receive()
        self._check_shape("rows", rows, dispatched.rows.shape)
        weights = None if weights is None else weights.float()
        if _is_tracked(rows, weights):
            if out is not None or send_only:
                raise InvalidArgumentError("combine: autograd works with neither `out` nor `send_only`")
            return _Combine.apply(rows, weights, self, dispatched)
        if out is None:
            out = rows.new_empty(len(dispatched.sent_ids), self.hidden)
        self._buffer.combine(
            dispatched.layout,
            input=_plain(rows),
            route=dispatched.route,
            weights=None if weights is None else _plain(weights),
            output=out,
            send_only=send_only,
        )
        self._has_sent = send_only
        return out

    def receive(self) -> None:
        """Completes the call that was made with `send_only`, if there is one. The next call would do so first."""
        if self._has_sent:
            self._buffer.receive()
            self._has_sent = False

    def return_to_senders(self, values: Tensor, dispatched: Dispatched) -> Tensor:
        """Sums `top_k` float32 values for each row, over the rows of each of this rank's tokens on all ranks."""
        used, tokens = dispatched.used(), self.comm.size * self.max_tokens
        # Rows without a token go to one more row, which is dropped. After a failure, the sources may be anything.
        places = dispatched.sources.long().where(used, tokens).clamp(0, tokens).flatten()
        terms = values.new_zeros(tokens + 1, self.top_k).index_add_(0, places, values.reshape(-1, self.top_k))
        self.comm.reduce_scatter(terms[:tokens], sums := values.new_empty(self.max_tokens, self.top_k))
        return sums[: len(dispatched.sent_ids)]

    @staticmethod
    def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
        if tuple(tensor.shape) != tuple(shape):
            raise InvalidArgumentError(f"`{name}` has the shape {list(tensor.shape)}, not {list(shape)}")

    def _room(self, layout: Layout, ids: Tensor) -> int:
        if layout != "flat":
            return self.max_tokens * (self.comm.size if layout == "expert-major" else 1)
        counts = ranks_of_tokens(ids, self.comm.size, self.local_experts).sum(0).cpu()
        self.comm.all_reduce(counts)
        return int(counts[self.comm.rank])

    def _allocate(
        self, layout: Layout, room: int, ids: Tensor, has_weights: bool, is_fp8: bool, by_column: bool, zeroes: bool
    ) -> Dispatched:
        route = ids.new_empty(self._buffer.route_length(layout), dtype=torch.int32)
        counts = route.new_empty(self.local_experts if layout == "expert-major" else self.comm.size)
        matrices, groups = () if layout == "flat" else (len(counts),), self.hidden // SCALE_GROUP
        rows = route.new_empty(*matrices, room, self.hidden, dtype=self.fp8_dtype if is_fp8 else self.dtype)
        scales = None
        if is_fp8:
            scales = route.new_empty(*matrices, *((groups, room) if by_column else (room, groups)), dtype=torch.float32)
        per_id = (*matrices, room, self.top_k)
        return Dispatched(
            layout=layout,
            rows=rows.zero_() if zeroes else rows,
            scales=scales.mT if scales is not None and by_column else scales,
            counts=counts,
            ids=None if layout == "expert-major" else ids.new_empty(per_id),
            weights=route.new_empty(per_id, dtype=torch.float32) if has_weights else None,
            sources=route.new_empty(*matrices, room),
            route=route,
            sent_ids=ids,
        )


def ranks_of_tokens(ids: Tensor, ranks: int, local_experts: int) -> Tensor:
    """[tokens, ranks]: whether the token goes to the rank. An id that is no expert's counts for none."""
    places = (ids // local_experts).clamp(-1, ranks) + 1
    return ids.new_zeros(len(ids), ranks + 2, dtype=torch.bool).scatter_(1, places, True)[:, 1:-1]


def _architecture(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).gcnArchName)


def _is_tracked(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _plain(tensor: Tensor) -> Tensor:
    return (tensor.detach() if tensor.requires_grad else tensor).contiguous()


class _Dispatch(torch.autograd.Function):
    """The gradient of a dispatch is a combine."""

    @staticmethod
    def forward(
        context: Any,
        _tokens: Tensor,
        _weights: Tensor | None,
        experts: Experts,
        got: Dispatched,
        run: Callable[[], None],
    ) -> tuple[Tensor, Tensor | None]:
        run()
        context.experts, context.got, context.ids = experts, got.without_rows(), got.ids
        return got.rows, got.weights

    @staticmethod
    def backward(context: Any, of_rows: Tensor, of_weights: Tensor | None) -> tuple[Tensor | None, ...]:
        experts, got = context.experts, context.got
        if of_weights is not None:
            of_weights = experts.return_to_senders(of_weights.detach().where(context.ids >= 0, 0), got)
        return experts.combine(of_rows.detach(), got), of_weights, None, None, None


class _Combine(torch.autograd.Function):
    """The gradient of a combine is a dispatch with the same ids, whose rows come in the same order."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weights: Tensor | None, experts: Experts, got: Dispatched) -> Tensor:
        context.experts, context.got = experts, got.without_rows()
        context.save_for_backward(None if weights is None else rows, weights)
        return experts.combine(rows, got, weights)

    @staticmethod
    def backward(context: Any, of_sums: Tensor) -> tuple[Tensor | None, ...]:
        experts, got, (rows, weights) = context.experts, context.got, context.saved_tensors
        used, comm = got.used()[..., None], experts.comm
        of_rows = experts.dispatch(of_sums.detach(), got.sent_ids, layout=got.layout, room=got.rows.shape[-2]).rows
        of_rows = of_rows.where(used, 0)
        if weights is None:
            return of_rows, None, None, None
        # Each row needs its token's ids and weights, and float32 holds any id.
        own = weights.new_zeros(experts.max_tokens, 2, experts.top_k)
        own[: len(weights)] = torch.stack([got.sent_ids.float(), weights.detach()], 1)
        comm.all_gather(own, everyone := own.new_empty(comm.size * experts.max_tokens, 2, experts.top_k))
        row_ids, row_weights = everyone[got.sources.long().clamp(0, len(everyone) - 1)].unbind(-2)
        own_ids = comm.rank * experts.local_experts + torch.arange(experts.local_experts, device=used.device)
        chosen = used & (row_ids == own_ids[:, None, None])
        products = (of_rows.float() * rows.detach()).sum(-1, keepdim=True)
        of_weights = experts.return_to_senders(products.where(chosen, 0), got)
        return (of_rows * row_weights.where(chosen, 0).sum(-1, keepdim=True)).to(rows.dtype), of_weights, None, None
