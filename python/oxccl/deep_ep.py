"""DeepEP's `Buffer`, as vLLM and SGLang call it, on oxccl's dispatch and combine.

Import it in place of `deep_ep`, or call `stand_in` to have `import deep_ep` give it. Calls run in the current stream,
so the arguments that tune DeepEP's own streams, queues and blocks are taken and have no effect.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from ._errors import InvalidArgumentError, InvalidUsageError
from .experts import SCALE_GROUP, Dispatched, Experts, communicator_of, ranks_of_tokens

__all__ = ["Buffer", "Config", "EventOverlap", "stand_in", "topk_idx_t"]

Tokens: TypeAlias = Tensor | tuple[Tensor, Tensor]
Hook = Callable[[], None]

topk_idx_t = torch.int64

# The normal mode's buffer grows in powers of two between these.
_LEAST_TOKENS, _MOST_TOKENS = 128, 65535


def stand_in() -> None:
    """Makes `import deep_ep` give this module from now on, in this process."""
    if sys.modules.setdefault("deep_ep", sys.modules[__name__]) is not sys.modules[__name__]:
        raise InvalidUsageError("stand_in() came too late, since another deep_ep has been imported")


@dataclass
class Config:
    """DeepEP's tuning. Buffers here size themselves at their first call."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0


class EventOverlap:
    """The end of a call in its stream. As a context manager, it is waited for on exit."""

    def __init__(self, event: Any = None, extra_tensors: object = None) -> None:
        self.event, self.extra_tensors = event, extra_tensors

    def current_stream_wait(self) -> None:
        if self.event is not None:
            self.event.wait()

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: object) -> None:
        self.current_stream_wait()


@dataclass
class _Handle:
    experts: Experts
    got: Dispatched


class Buffer:
    """Dispatch and combine among the ranks of a PyTorch group with any backend, on CUDA or CPU tensors."""

    num_sms = 20

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        use_fabric: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
    ) -> None:
        if enable_shrink:
            raise InvalidArgumentError("`enable_shrink` is not offered: a dead rank fails the buffer, and is named")
        self.group, self.rank, self.group_size = group, group.rank(), group.size()
        self.num_nvl_bytes, self.num_rdma_bytes, self.low_latency_mode = num_nvl_bytes, num_rdma_bytes, low_latency_mode
        self.comm = communicator_of(group)
        self._experts: dict[tuple[object, ...], Experts] = {}
        self._pending: Hook | None = None

    def destroy(self) -> None:
        self._complete()
        self.comm.close()
        self._experts.clear()

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(torch.cuda.current_stream().record_event() if torch.cuda.is_available() else None)

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return 0

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """The two modes share no memory here, so there is nothing to clean."""

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """The tokens for each rank and for each expert, and whether each token goes to each rank."""
        self._start(previous_event)
        if num_experts <= 0 or num_experts % self.group_size:
            raise InvalidArgumentError(f"`num_experts` is {num_experts}, not a multiple of the {self.group_size} ranks")
        ids = topk_idx.long()
        is_in_rank = ranks_of_tokens(ids, self.group_size, num_experts // self.group_size).contiguous()
        places = ids.clamp(-1, num_experts).flatten() + 1
        per_expert = ids.new_zeros(num_experts + 2).scatter_add_(0, places, torch.ones_like(places))[1:-1]
        return is_in_rank.sum(0, dtype=torch.int32), None, per_expert.int(), is_in_rank, self._end(async_finish)

    @torch.no_grad()  # type: ignore[untyped-decorator, unused-ignore]
    def dispatch(
        self,
        x: Tokens,
        handle: _Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, list[int] | None, _Handle | None, EventOverlap]:
        """A row for each token and rank. It waits for the GPU, unless it has a `handle` or `num_worst_tokens`."""
        self._start(previous_event)
        rows = x[0] if isinstance(x, tuple) else x
        per_expert: list[int] = []
        if handle is not None:
            experts, ids, room = handle.experts, handle.got.sent_ids, len(handle.got.rows)
        elif topk_idx is None or num_tokens_per_rank is None or num_tokens_per_expert is None:
            raise InvalidArgumentError("dispatch: give a `handle`, or `topk_idx` and the counts of get_dispatch_layout")
        else:
            ids, room, most = topk_idx.clone(), num_worst_tokens, -(-num_worst_tokens // self.group_size)
            if not num_worst_tokens:
                room, most, per_expert = self._count(len(rows), num_tokens_per_rank, num_tokens_per_expert)
            most = min(max(1 << (most - 1).bit_length(), _LEAST_TOKENS), _MOST_TOKENS)
            experts = self._experts_for("normal", rows, ids, len(num_tokens_per_expert), most)
        is_packed = isinstance(x, tuple) and x[1].dtype == torch.int32
        tokens = (rows, _unpack_exponents(x[1], rows.shape[-1])) if is_packed else x
        got = experts.dispatch(tokens, ids, topk_weights, layout="flat", room=room)
        received: Tokens = got.rows
        if got.scales is not None:
            received = got.rows, _pack_exponents(got.scales) if is_packed else got.scales
        if handle is not None:
            return received, None, None, None, None, self._end(async_finish)
        aligned = [-(-count // expert_alignment) * expert_alignment for count in per_expert]
        return received, got.ids, got.weights, aligned, _Handle(experts, got.without_rows()), self._end(async_finish)

    @torch.no_grad()  # type: ignore[untyped-decorator, unused-ignore]
    def combine(
        self,
        x: Tensor,
        handle: _Handle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Sums each token's rows without weights, and likewise its rows of `topk_weights`."""
        self._start(previous_event)
        sums = handle.experts.combine(x, handle.got)
        for term in bias if isinstance(bias, tuple) else (bias,):
            if term is not None:
                sums += term
        weights = None if topk_weights is None else handle.experts.return_to_senders(topk_weights.float(), handle.got)
        return sums, weights, self._end(async_finish)

    @torch.no_grad()  # type: ignore[untyped-decorator, unused-ignore]
    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Tokens, Tensor, _Handle, EventOverlap, Hook | None]:
        """A padded matrix for each local expert, with column-major scales if it is FP8, and the rows used in each."""
        self._start(None)
        if use_ue8m0 and not round_scale:
            raise InvalidArgumentError("low_latency_dispatch: `use_ue8m0` needs `round_scale`")
        experts = self._experts_for("low latency", x, topk_idx, num_experts, num_max_dispatch_tokens_per_rank)
        got = experts.dispatch(
            x, topk_idx, fp8=use_fp8, round_scales=round_scale, scales_by_column=True, send_only=return_recv_hook
        )
        scales = got.scales
        if scales is not None and use_ue8m0:
            scales = got.counts.new_empty(len(scales), -(-scales.shape[2] // 4), scales.shape[1]).mT

        def receive() -> None:
            experts.receive()
            if scales is not None and scales is not got.scales:
                scales.copy_(_pack_exponents(got.scales))
            if cumulative_local_expert_recv_stats is not None:
                cumulative_local_expert_recv_stats.add_(got.counts)

        hook, received = self._defer(receive, return_recv_hook), got.rows if scales is None else (got.rows, scales)
        return received, got.counts, _Handle(experts, got.without_rows()), self._end(async_finish), hook

    @torch.no_grad()  # type: ignore[untyped-decorator, unused-ignore]
    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: _Handle,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Each token's weighted sum. The ids are those of the handle's dispatch."""
        self._start(None)
        if zero_copy:
            raise InvalidArgumentError("low_latency_combine: `zero_copy` is not offered; `x` is read where it is")
        sums = handle.experts.combine(x, handle.got, topk_weights, out=out, send_only=return_recv_hook)
        hook = self._defer(handle.experts.receive, return_recv_hook)
        return sums, self._end(async_finish), hook

    def _start(self, previous_event: EventOverlap | None) -> None:
        self._complete()
        if previous_event is not None:
            previous_event.current_stream_wait()

    def _end(self, async_finish: bool) -> EventOverlap:
        return self.capture() if async_finish else EventOverlap()

    def _complete(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending()

    def _defer(self, receive: Hook, is_deferred: bool) -> Hook | None:
        """One call can await its hook, so the next call runs it if the program has not."""
        if not is_deferred:
            receive()
            return None
        self._pending = receive
        return lambda: self._complete() if self._pending is receive else None

    def _count(self, tokens: int, per_rank: Tensor, per_expert: Tensor) -> tuple[int, int, list[int]]:
        """With all ranks: the rows that come to this one, the most tokens of any, and each local expert's tokens."""
        if per_rank.is_cuda and torch.cuda.is_current_stream_capturing():
            raise InvalidUsageError("dispatch waits for the GPU without `num_worst_tokens`, so it cannot be captured")
        senders = torch.zeros(self.group_size, dtype=torch.int64, device="cpu")
        senders[self.rank] = tokens
        sums = torch.cat([senders, torch.cat([per_rank, per_expert]).cpu()])
        self.comm.all_reduce(sums)
        senders, rows, experts = sums.split([self.group_size, self.group_size, len(per_expert)])
        return int(rows[self.rank]), int(senders.max()), experts.chunk(self.group_size)[self.rank].tolist()

    def _experts_for(self, mode: str, rows: Tensor, ids: Tensor, experts: int, max_tokens: int) -> Experts:
        """Only a call tells the shape, so each is made at its first call. The normal mode's is replaced to grow."""
        dtype = torch.float16 if rows.dtype == torch.float16 else torch.bfloat16
        key = (mode, rows.device, dtype, rows.shape[-1], ids.shape[-1], experts, mode == "normal" or max_tokens)
        if key not in self._experts or self._experts[key].max_tokens < max_tokens:
            if rows.is_cuda and torch.cuda.is_current_stream_capturing():
                raise InvalidUsageError("the first dispatch of a shape allocates memory, so it cannot be captured")
            self._experts.pop(key, None)
            self._experts[key] = Experts(
                self.comm,
                experts=experts,
                top_k=ids.shape[-1],
                hidden=rows.shape[-1],
                max_tokens=max_tokens,
                dtype=dtype,
                device=rows.device,
            )
        return self._experts[key]


def _pack_exponents(scales: Tensor) -> Tensor:
    """UE8M0: the exponents of four powers of two in each int32."""
    exponents = torch.nn.functional.pad((scales.view(torch.int32) >> 23).to(torch.uint8), (0, -scales.shape[-1] % 4))
    return exponents.contiguous().view(-1).view(torch.int32).view(*scales.shape[:-1], exponents.shape[-1] // 4)


def _unpack_exponents(packed: Tensor, hidden: int) -> Tensor:
    groups = torch.arange(hidden // SCALE_GROUP, dtype=torch.int32, device=packed.device)
    return ((packed[:, groups // 4] >> groups % 4 * 8 & 255) << 23).view(torch.float32)
