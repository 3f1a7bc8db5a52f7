"""NVIDIA's prebuilt library for experts, whose kernels are compiled against NVIDIA's headers when they first run."""

from typing import Any

import nccl.ep as ep
import torch

from nccl4py_world import world
from rank import check, expect, expect_oxccl_in_log
from torch_world import DEVICE, RANK, SIZE, data, expect_equal

TOKENS, HIDDEN, OWN_EXPERTS, CHOICES = 32, 2048, 4, 2
EXPERTS = OWN_EXPERTS * SIZE
STREAM = torch.cuda.current_stream().cuda_stream


def new_group(algorithm: Any) -> Any:
    # Few blocks, since those of all ranks on one GPU must run at the same time.
    config = ep.GroupConfig(
        algorithm=algorithm,
        num_experts=EXPERTS,
        max_dispatch_tokens_per_rank=TOKENS,
        max_recv_tokens_per_rank=TOKENS * SIZE,
        max_token_bytes=2 * HIDDEN,
        max_num_sms=16,
    )
    return ep.Group.create(world(), config)


def choices_of(rank: int) -> torch.Tensor:
    scores = torch.rand(TOKENS, EXPERTS, generator=torch.Generator().manual_seed(rank))
    return scores.topk(CHOICES).indices.to(DEVICE)


def zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def expect_no_failure() -> None:
    """A failure ends the kernels' waits, and nccl_ep then returns whatever is in its buffers."""
    torch.cuda.synchronize()
    expect(world().get_async_error() == 0, f"the communicator has failed: {world().get_last_error()}")


OWN_TOKENS = data(RANK, TOKENS * HIDDEN).view(TOKENS, HIDDEN).to(DEVICE, torch.bfloat16)
WEIGHTS = torch.ones(TOKENS, CHOICES, device=DEVICE)


@check
def low_latency() -> None:
    """Expert e multiplies by e + 1."""
    group, choices = new_group(ep.Algorithm.LOW_LATENCY), choices_of(RANK)
    expect_oxccl_in_log()
    routing = ep.Tensor(choices)
    handle = group.create_handle(ep.Layout.EXPERT_MAJOR, routing, stream=STREAM)
    received, counts = zeros(OWN_EXPERTS, SIZE * TOKENS, HIDDEN), zeros(OWN_EXPERTS, dtype=torch.int32)
    own = torch.arange(OWN_EXPERTS * RANK, OWN_EXPERTS * (RANK + 1), device=DEVICE)
    for _ in range(3):
        handle.dispatch(
            ep.DispatchInputs(tokens=ep.Tensor(OWN_TOKENS)),
            ep.DispatchOutputs(tokens=ep.Tensor(received)),
            layout_info=ep.LayoutInfo(expert_counters=ep.Tensor(counts)),
            stream=STREAM,
        )
        results, combined = received * (own + 1).view(-1, 1, 1).to(received), zeros(TOKENS, HIDDEN)
        outputs = ep.CombineOutputs(tokens=ep.Tensor(combined), topk_weights=ep.Tensor(WEIGHTS))
        handle.combine(ep.CombineInputs(tokens=ep.Tensor(results)), outputs, stream=STREAM)
        expect_no_failure()
        everyones = torch.cat([choices_of(rank) for rank in range(SIZE)]).flatten()
        expect_equal(counts, everyones.bincount(minlength=EXPERTS)[own])
        expect_equal(combined, OWN_TOKENS.float() * (choices + 1).sum(1, keepdim=True), tolerance=1 / 128)
    handle.destroy()
    group.destroy()


@check
def high_throughput() -> None:
    """Each rank gives its tokens back as they came, so each comes home once from every rank that it went to."""
    group, choices = new_group(ep.Algorithm.HIGH_THROUGHPUT), choices_of(RANK)
    routing = ep.Tensor(choices)
    handle = group.create_handle(ep.Layout.FLAT, routing, stream=STREAM)
    received, combined = ep.Tensor(zeros(SIZE * TOKENS, HIDDEN)), zeros(TOKENS, HIDDEN)
    weights, experts = (ep.Tensor(zeros(SIZE * TOKENS, CHOICES, dtype=kind)) for kind in (torch.float32, torch.int64))
    handle.dispatch(
        ep.DispatchInputs(tokens=ep.Tensor(OWN_TOKENS), topk_weights=ep.Tensor(WEIGHTS)),
        ep.DispatchOutputs(tokens=received, topk_weights=weights, topk_idx=experts),
        stream=STREAM,
    )
    handle.combine(ep.CombineInputs(tokens=received), ep.CombineOutputs(tokens=ep.Tensor(combined)), stream=STREAM)
    expect_no_failure()
    visits = sum((choices // OWN_EXPERTS == rank).any(1, keepdim=True) for rank in range(SIZE))
    expect_equal(combined, OWN_TOKENS.float() * visits)
    handle.destroy()
    group.destroy()
