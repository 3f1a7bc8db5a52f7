"""A mixture of experts in which expert e multiplies by e + 1, on values for which every step is exact."""

from collections.abc import Callable

import torch

from rank import place
from torch_world import DEVICE, RANK, SIZE, expect_equal

LOCAL_EXPERTS, TOP_K, HIDDEN, MAX_TOKENS = 2, 2, 2048, 16
EXPERTS = LOCAL_EXPERTS * SIZE

_random = torch.Generator().manual_seed(RANK)
_count = 3 + RANK
TOKENS = torch.randint(-1, 2, (_count, HIDDEN), generator=_random).to(DEVICE, torch.bfloat16)
IDS = torch.rand(_count, EXPERTS, generator=_random).argsort(1)[:, :TOP_K].contiguous().to(DEVICE)
WEIGHTS = (torch.randint(1, 3, (_count, TOP_K), generator=_random) / 2).to(DEVICE)

_gains = (torch.arange(LOCAL_EXPERTS) + RANK * LOCAL_EXPERTS + 1).to(DEVICE)


def expect_sums(sums: torch.Tensor) -> None:
    expect_equal(sums, TOKENS * ((IDS + 1) * WEIGHTS).sum(1, keepdim=True))


def check_eagerly_and_in_a_graph(layer: Callable[[], torch.Tensor]) -> None:
    """Each replay finds other tokens and ids. The graph needs a GPU."""
    expect_sums(layer())
    if not place.on_gpu:
        return
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sums = layer()
    for _ in range(3):
        TOKENS.neg_()
        IDS.add_(1).remainder_(EXPERTS)
        graph.replay()
        expect_sums(sums)


def run_by_expert(rows: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    """On a matrix for each local expert, which is FP8 if it has scales."""
    values = rows.float() * (1 if scales is None else scales.repeat_interleave(128, -1))
    return (values * _gains[:, None, None]).bfloat16()


def run_by_row(rows: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """On rows with local ids, of which those outside the local experts count for nothing."""
    factors = ((ids[..., None] == torch.arange(LOCAL_EXPERTS, device=DEVICE)) * _gains).sum(-1) * weights
    return (rows * factors.sum(1, keepdim=True)).bfloat16()
