"""The distributed tests that come with PyTorch and run on Gloo. `OXCCL_TEST_BACKEND=gloo` runs them there."""

import os
from pathlib import Path

import pytest
from ranks import PATIENCE, Rank

pytest.importorskip("expecttest", reason="PyTorch's tests need expecttest")

import pytorch_suite

BACKEND = os.environ.get("OXCCL_TEST_BACKEND", "oxccl")

# They wait for timeouts of seconds, and fail if a rank is that late by chance.
TIMED = [
    "test_barrier_timeout_full_group",
    "test_barrier_timeout_global",
    "test_barrier_timeout_group",
    "test_monitored_barrier_failure_order",
    "test_monitored_barrier_gloo",
]


@pytest.mark.parametrize("name", pytorch_suite.names())
def test_pytorchs_own(bare_rank: Rank, name: str, tmp_path: Path) -> None:
    if name in TIMED and not os.environ.get("OXCCL_TEST_SLOW"):
        pytest.skip("it is timed; set OXCCL_TEST_SLOW=1")
    if reason := pytorch_suite.run(name, BACKEND, bare_rank.number, tmp_path, PATIENCE):
        pytest.skip(reason)
