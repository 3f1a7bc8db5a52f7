"""Ranks that count as being on two hosts, and talk over the loopback interface."""

import os

import pytest
import torch
from ranks import Rank
from test_communicator import check_every_collective
from test_errors import test_ctrl_c_ends_a_wait_and_tells_the_peers as check_ctrl_c
from test_torch_calls import CALLS, compare_with_gloo
from test_torch_groups import test_receives_from_any_rank as check_any_rank
from test_torch_groups import test_tags_pick_messages as check_tags
from test_torch_training import ddp, fsdp2
from test_torch_training import test_training_matches_one_process as check_training


def move_to_host(rank: Rank) -> None:
    os.environ["NCCL_HOSTID"] = f"host {rank.number // 2}"


def test_the_communicator_spans_hosts(new_rank: Rank) -> None:
    move_to_host(new_rank)
    for length in (0, 5, 40_000):
        check_every_collective(new_rank, "numpy", length)


def test_the_backend_spans_hosts(new_rank: Rank) -> None:
    move_to_host(new_rank)
    for call in CALLS.values():
        compare_with_gloo(new_rank, call, torch.float32)
    check_any_rank(new_rank)
    check_tags(new_rank)
    check_training(new_rank, ddp)
    check_training(new_rank, fsdp2)


@pytest.mark.parametrize("wait", ["all_reduce", "recv"])
def test_ctrl_c_ends_a_wait_for_another_host(new_rank: Rank, wait: str) -> None:
    os.environ["NCCL_HOSTID"] = f"host {new_rank.number}"
    check_ctrl_c(new_rank, wait)
