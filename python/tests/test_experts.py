"""Dispatch and combine on tensors, against a mixture that one process works out alone."""

import pytest
import torch
from ranks import Rank

import oxccl
from oxccl import deep_ep
from oxccl.experts import Experts, Layout

EXPERTS, TOP_K, HIDDEN = 6, 3, 256


def batch(rank: Rank, number: int, tokens: int | None = None) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Tokens, ids and weights whose products and sums are exact in bfloat16. Rank 1 has none by default."""
    random, tokens = torch.Generator().manual_seed(number), [5, 0, 8][number] if tokens is None else tokens
    values = torch.randint(-1, 2, (tokens, HIDDEN), generator=random).bfloat16()
    ids = torch.rand(tokens, EXPERTS + 1, generator=random).argsort(1)[:, :TOP_K] - 1
    weights = torch.randint(1, 3, (tokens, TOP_K), generator=random) / 2
    return values.to(rank.device), ids.to(rank.device), weights.to(rank.device)


def mixture(values: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    """Expert e multiplies by `gains[e]`, and -1 is none."""
    return values.float() * (gains[ids] * weights * (ids >= 0)).sum(-1, keepdim=True)


def all_gains(rank: Rank) -> torch.Tensor:
    return torch.arange(1.0, EXPERTS + 1, device=rank.device)


def new_experts(rank: Rank) -> Experts:
    return Experts(rank.comm, experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=8)


@pytest.mark.parametrize("layout", ["expert-major", "rank-major", "flat"])
def test_a_mixture_and_its_gradients(rank: Rank, layout: Layout) -> None:
    experts, (values, ids, weights) = new_experts(rank), batch(rank, rank.number)
    own = slice(2 * rank.number, 2 * rank.number + 2)
    inputs = [tensor.clone().requires_grad_() for tensor in (values, weights, all_gains(rank)[own])]
    if layout == "expert-major":
        got = experts.dispatch(inputs[0], ids.int())
        output = experts.combine((got.rows * inputs[2][:, None, None]).bfloat16(), got, inputs[1])
    else:
        got = experts.dispatch(inputs[0], ids, inputs[1], layout=layout)
        output = experts.combine(mixture(got.rows, got.ids, got.weights, inputs[2]).bfloat16(), got)
        assert layout != "flat" or got.used().all()
    # As when one buffer holds the ids of every layer.
    ids.fill_(0)
    output.backward(values.roll(1, 1))

    gains = all_gains(rank).requires_grad_()
    for number in range(rank.size):
        values, ids, weights = batch(rank, number)
        alone = mixture(values.requires_grad_(), ids, weights.requires_grad_(), gains)
        alone.backward(values.detach().roll(1, 1).float())
        if number == rank.number:
            assert torch.equal(output.float(), alone)
            assert torch.equal(inputs[0].grad, values.grad) and torch.equal(inputs[1].grad, weights.grad)
    assert torch.equal(inputs[2].grad, gains.grad[own])


def test_bad_arguments_are_refused(rank: Rank) -> None:
    experts, (values, ids, weights) = new_experts(rank), batch(rank, 0)
    got = experts.dispatch(values, ids)
    for call, words in [
        (lambda: experts.dispatch(values.half(), ids), "`input` holds torch.float16, not bf16"),
        (lambda: experts.dispatch(values, ids[:, :2]), r"`ids` has the shape \[5, 2\], not \[5, 3\]"),
        (lambda: experts.dispatch(*batch(rank, 0, 9)[:2]), "9 tokens, but the buffer is for at most 8"),
        (lambda: experts.dispatch(values, ids, layout="sorted"), "not expert-major, rank-major or flat"),
        (lambda: experts.dispatch(values.clone().requires_grad_(), ids, fp8=True), "autograd"),
        (lambda: experts.combine(got.rows, got, weights[:0]), "weights has 0 elements, not 15"),
    ]:
        with pytest.raises(oxccl.InvalidArgumentError, match=words):
            call()
    assert torch.equal(experts.combine(got.rows, got), values * (ids >= 0).sum(1, keepdim=True))


def test_a_graph_follows_its_ids(gpu_rank: Rank) -> None:
    experts, graph = new_experts(gpu_rank), torch.cuda.CUDAGraph()
    values, ids, weights = batch(gpu_rank, gpu_rank.number, 4)
    with torch.cuda.graph(graph):
        got = experts.dispatch(values, ids, send_only=True)
        output = experts.combine(got.rows, got, weights)
    for _ in range(3):
        ids.copy_(ids.roll(1, 0))
        graph.replay()
        assert torch.equal(output.float(), mixture(values, ids, weights, torch.ones_like(all_gains(gpu_rank))))


def test_the_fused_norm_gives_fp8(rank: Rank) -> None:
    values, weight = batch(rank, rank.number, 3)[0], torch.linspace(1, 2, HIDDEN, device=rank.device).bfloat16()
    fp8, scales = torch.empty_like(values, dtype=new_experts(rank).fp8_dtype), torch.zeros(2, 4, device=rank.device)
    options = {"residual": torch.ones_like(values), "weight": weight, "eps": 1e-5}
    with pytest.raises(oxccl.InvalidArgumentError, match="8 scales are not for 3 rows"):
        rank.comm.all_reduce_rms_norm(values, fp8=(fp8, scales), **options)
    rank.comm.all_reduce_rms_norm(values, fp8=(fp8, scales), scales_by_column=True, **options)
    torch.testing.assert_close(widened(fp8, scales.T[:3]), values.float(), rtol=1 / 16, atol=1e-3)


def widened(rows: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    if scales.dtype == torch.int32:
        scales = 2.0 ** (torch.stack([scales[..., 0] & 255, scales[..., 0] >> 8 & 255], -1) - 127)
    return rows.float() * scales.repeat_interleave(128, -1)


@pytest.mark.parametrize("use_ue8m0", [False, True])
def test_deep_ep_at_low_latency(rank: Rank, use_ue8m0: bool) -> None:
    buffer, gains = deep_ep.Buffer(rank.gloo, low_latency_mode=True), all_gains(rank)
    # The second dispatch comes before the hook of the first.
    batches = [batch(rank, rank.number), batch(rank, rank.number, 7)]
    options = {"round_scale": use_ue8m0, "use_ue8m0": use_ue8m0, "return_recv_hook": True}
    sent = [buffer.low_latency_dispatch(values, ids, 8, EXPERTS, **options) for values, ids, _ in batches]
    for (values, ids, weights), ((rows, scales), counts, handle, _, hook) in zip(batches, sent, strict=True):
        hook()
        assert rows.shape == (2, 24, HIDDEN) and scales.mT.is_contiguous() and counts.dtype == torch.int32
        results = widened(rows, scales) * gains.view(rank.size, 2, 1, 1)[rank.number]
        output, event, _ = buffer.low_latency_combine(results.bfloat16(), ids, weights, handle, async_finish=True)
        event.current_stream_wait()
        assert torch.equal(output.float(), mixture(values, ids, weights, gains))
    everyone = torch.cat([batch(rank, number, 7)[1] for number in range(rank.size)])
    assert counts.tolist() == [(everyone == 2 * rank.number + local).sum() for local in range(2)]
    buffer.destroy()


def test_deep_ep_says_what_cannot_be_captured(gpu_rank: Rank) -> None:
    buffer, (values, ids, _) = deep_ep.Buffer(gpu_rank.gloo), batch(gpu_rank, 0)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        per_rank, _, per_expert, *_ = buffer.get_dispatch_layout(ids, EXPERTS)
        with pytest.raises(oxccl.InvalidUsageError, match="without `num_worst_tokens`"):
            buffer.dispatch(values, topk_idx=ids, num_tokens_per_rank=per_rank, num_tokens_per_expert=per_expert)
        with pytest.raises(oxccl.InvalidUsageError, match="first dispatch of a shape"):
            buffer.low_latency_dispatch(values, ids, 8, EXPERTS)
    buffer.destroy()


def test_deep_ep_in_normal_mode(rank: Rank) -> None:
    buffer, gains = deep_ep.Buffer(rank.gloo), all_gains(rank)
    # The second step outgrows the first one's memory, and the third has a fixed size.
    for sizes, worst in [([5, 0, 8], 0), ([1, 200, 0], 0), ([5, 0, 8], 24)]:
        values, ids, weights = batch(rank, rank.number, sizes[rank.number])
        per_rank, _, per_expert, is_in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
        layout = {"num_tokens_per_rank": per_rank, "num_tokens_per_expert": per_expert, "is_token_in_rank": is_in_rank}
        rows, own_ids, own_weights, counts, handle, _ = buffer.dispatch(
            values, topk_idx=ids, topk_weights=weights, expert_alignment=4, num_worst_tokens=worst, **layout
        )
        assert counts == ([] if worst else [((own_ids == local).sum() + 3) // 4 * 4 for local in range(2)])
        assert len(rows) == (worst or (own_ids >= 0).any(1).sum())
        results = mixture(rows, own_ids, own_weights, gains[2 * rank.number :]).bfloat16()
        output, returned, _ = buffer.combine(results, handle, topk_weights=own_weights)
        assert torch.equal(output.float(), mixture(values, ids, weights, gains))
        assert torch.equal(returned, weights * (ids >= 0))

        exponents = torch.full((len(values), 1), 128 | 126 << 8, dtype=torch.int32, device=rank.device)
        again = buffer.dispatch((values.to(handle.experts.fp8_dtype), exponents), handle)[0]
        used, factors = (own_ids >= 0).any(1), torch.tensor([2.0, 0.5], device=rank.device).repeat_interleave(128)
        assert torch.equal(widened(*again)[used], rows[used] * factors)
    buffer.destroy()
