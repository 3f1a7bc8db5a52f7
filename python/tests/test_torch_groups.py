"""Overlap, sends and receives, sub-groups, and the failures and ends of process groups."""

import logging.handlers
import os
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import DIES_ON_PURPOSE, TIMEOUT, Rank
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import oxccl
from oxccl._torch.link import channel_blocks
from oxccl._torch.worker import Worker

LARGE = 3_000_000


def test_an_asynchronous_call_runs_beside_its_caller(rank: Rank) -> None:
    rank.join_torch()
    data, other = torch.ones(LARGE, device=rank.device), torch.ones(8, device=rank.device)
    # The first use of a GPU kernel, and of the group on the GPU, would wait for the peers.
    dist.all_reduce(other.add_(1))
    if rank.number == 0:
        work = dist.all_reduce(data, async_op=True)
        assert other.add_(1).tolist() == [7] * 8 and not work.is_completed()
        with pytest.raises(TimeoutError):
            work.wait(timedelta(milliseconds=10))
        rank.flag("started")
        # The peers can finish only if this rank's call goes on while it makes none.
        rank.await_flag("finished")
        assert work.get_future().wait()[0].unique().tolist() == [3] and work.is_completed()
    else:
        rank.await_flag("started")
        dist.all_reduce(data)
        assert data.unique().tolist() == [3]
        rank.flag("finished")


def test_calls_keep_their_order(rank: Rank) -> None:
    rank.join_torch()
    tensors = [torch.ones(length, device=rank.device) for length in range(1, 40)]
    works = [dist.all_reduce(tensor, async_op=len(tensor) % 5 > 0) for tensor in tensors]
    assert all(work.wait() for work in works if work is not None)
    assert torch.cat(tensors).unique().tolist() == [3]


def test_a_callback_can_wait_for_another_call(rank: Rank) -> None:
    rank.join_torch()

    def again(future: torch.futures.Future) -> torch.Tensor:
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    future = dist.all_reduce(torch.ones(LARGE, device=rank.device), async_op=True).get_future().then(again)
    assert future.wait().unique().tolist() == [9]


def test_an_asynchronous_call_follows_streams(gpu_rank: Rank) -> None:
    gpu_rank.join_torch()
    data, out = torch.zeros(LARGE, device="cuda"), torch.zeros(3 * LARGE, device="cuda")
    torch.cuda._sleep(30_000_000 * (1 + gpu_rank.number))
    work = dist.all_gather_into_tensor(out, data + 1, async_op=True)
    # This would take the freed input's memory, if the call did not keep it.
    torch.full((LARGE,), 5.0, device="cuda")
    work.wait()
    assert out.unique().tolist() == [1]


def test_calls_replay_in_a_graph(gpu_rank: Rank) -> None:
    gpu_rank.join_torch()
    data, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    dist.all_reduce(data)
    with torch.cuda.graph(graph):
        dist.all_reduce(data)
        dist.all_reduce(data, async_op=True).wait()
    graph.replay()
    graph.replay()
    dist.barrier()
    assert data.unique().tolist() == [3**5]


def test_all_ranks_can_send_before_they_receive(rank: Rank) -> None:
    rank.join_torch()
    sent = [torch.full((length,), rank.number, device=rank.device) for length in (LARGE, 1, 0)]
    received = [torch.full_like(tensor, -1) for tensor in sent]
    operations = [dist.P2POp(dist.isend, tensor, rank.next) for tensor in sent]
    operations += [dist.P2POp(dist.irecv, tensor, rank.previous) for tensor in received]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    assert torch.cat(received).unique().tolist() == [rank.previous]


def test_a_receive_holds_up_no_collective(rank: Rank) -> None:
    rank.join_torch()
    data, received = torch.ones(4, device=rank.device), torch.zeros(4, device=rank.device)
    work = dist.irecv(received, rank.previous)
    dist.all_reduce(data)
    dist.send(data, rank.next)
    work.wait()
    assert received.tolist() == [3] * 4


def test_tags_pick_messages(cpu_rank: Rank) -> None:
    cpu_rank.join_torch()
    sends = [dist.isend(torch.full((2, 3), tag), cpu_rank.next, tag=tag) for tag in (1, 2, 3)]
    received = {tag: torch.zeros(3, 2, dtype=torch.int64).T for tag in (1, 2, 3, 4)}
    last = dist.irecv(received[4], cpu_rank.previous, tag=4)
    for tag in (3, 1, 2):
        dist.recv(received[tag], cpu_rank.previous, tag=tag)
    dist.send(torch.full((2, 3), 4), cpu_rank.next, tag=4)
    assert all(work.wait() for work in [*sends, last])
    assert all(tensor.unique().tolist() == [tag] for tag, tensor in received.items())


def test_a_message_of_another_size_is_an_error(cpu_rank: Rank) -> None:
    cpu_rank.join_torch()
    work = dist.isend(torch.ones(3), cpu_rank.next)
    with pytest.raises(oxccl.InvalidUsageError, match="12 bytes came for a tensor of 16"):
        dist.recv(torch.ones(4), cpu_rank.previous)
    work.wait()


def test_a_sub_group(rank: Rank) -> None:
    rank.join_torch()
    group, data = dist.new_group([0, 2]), torch.tensor([rank.number], device=rank.device)
    if rank.number != 1:
        dist.broadcast(data, 2, group=group)
        dist.all_reduce(data, group=group)
        assert (data.item(), dist.get_backend(group), group.size()) == (4, "oxccl", 2)
        dist.destroy_process_group(group)


def test_a_device_mesh(new_rank: Rank) -> None:
    new_rank.join_torch()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    whole = torch.arange(20.0).view(4, 5)
    left = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    right = distribute_tensor(whole.T, mesh, [Replicate(), Shard(0)])
    assert torch.equal((left @ right).full_tensor(), whole @ whole.T)
    number = torch.tensor(new_rank.number)
    dist.all_reduce(number, group=mesh["model"].get_group())
    assert number.item() == [1, 1, 5, 5][new_rank.number]


def test_a_timeout_names_the_missing_rank(new_rank: Rank) -> None:
    new_rank.join_torch()
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=5))
    if new_rank.number != 2:
        with pytest.raises(oxccl.RankTimeoutError) as caught:
            dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
        assert caught.value.ranks == (2,)


def test_a_receive_can_be_tried_again_after_a_timeout(new_rank: Rank) -> None:
    new_rank.join_torch()
    dist.barrier()
    group, first, second = dist.new_group([0, 1], timeout=timedelta(seconds=3)), torch.zeros(2), torch.zeros(2)
    if new_rank.number == 0:
        with pytest.raises(oxccl.RankTimeoutError):
            dist.recv(first, 1, group=group)
        new_rank.flag("timed out")
        dist.recv(second, 1, group=group)
        assert (first.tolist(), second.tolist()) == ([0, 0], [1, 1])
    elif new_rank.number == 1:
        new_rank.await_flag("timed out")
        dist.send(torch.ones(2), 0, group=group)


def test_a_job_that_comes_while_its_worker_stops_is_run() -> None:
    worker, gate = Worker(), threading.Event()
    worker.submit(gate.wait)
    worker.stop(0)
    late = worker.submit(lambda: 1)
    gate.set()
    assert late.result(TIMEOUT) == 1
    worker.stop(TIMEOUT)
    assert worker.submit(lambda: 2).result(TIMEOUT) == 2


def test_channels_to_and_from_15_peers_fit_on_an_a100() -> None:
    blocks = [channel_blocks(earlier) for earlier in range(30)]
    assert blocks[:2] == [32, 32] and sum(blocks) <= 2 * 108


def test_a_dead_rank_fails_training_and_receives(new_rank: Rank) -> None:
    new_rank.join_torch()
    model, data = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)), torch.ones(2)
    if new_rank.number == 3:
        dist.send(data, 2)
        for other in range(3):
            new_rank.await_flag(f"ready {other}")
        os._exit(DIES_ON_PURPOSE)
    if new_rank.number == 2:
        dist.recv(data, 3)
    new_rank.flag(f"ready {new_rank.number}")
    with pytest.raises(RuntimeError, match=r"RemoteError: .*rank 3"):
        model(data).sum().backward()
    with pytest.raises(oxccl.RemoteError) as caught:
        dist.recv(data, 3)
    assert caught.value.ranks == (3,)


def test_a_group_can_be_made_again_on_the_same_store(new_rank: Rank) -> None:
    store = dist.FileStore(f"{new_rank.folder}/kept", -1)
    for _ in range(3):
        dist.init_process_group("oxccl", store=store, rank=new_rank.number, world_size=new_rank.size)
        data = torch.ones(1)
        dist.all_reduce(data, async_op=True)
        forgotten = [dist.irecv(torch.ones(1), new_rank.next), dist.isend(torch.ones(1), new_rank.next)]
        dist.destroy_process_group()
        assert data.item() == 4
        for work in forgotten:
            with pytest.raises(oxccl.AbortedError):
                work.wait()


@pytest.mark.parametrize("then", ["call", "end", "wait"])
def test_a_mismatch_that_nobody_waits_for_is_logged_and_raised(new_rank: Rank, then: str) -> None:
    new_rank.join_torch()
    log = logging.handlers.BufferingHandler(10)
    logging.getLogger("oxccl").addHandler(log)
    if new_rank.number > 0:
        new_rank.await_flag("started")
    work = dist.all_reduce(torch.ones(1 + new_rank.number), async_op=True)
    if new_rank.number == 0:
        dist.all_reduce(torch.ones(1), async_op=True)
        new_rank.flag("started")
    while not log.buffer:
        time.sleep(0.005)
    assert "differs between ranks" in log.buffer[0].getMessage()
    if then == "wait":
        with pytest.raises(oxccl.InvalidUsageError):
            work.wait()
    else:
        with pytest.raises(oxccl.InvalidUsageError, match="differs between ranks"):
            dist.all_reduce(torch.ones(1), async_op=True) if then == "call" else dist.destroy_process_group()
    # An error that the program has seen is not raised again.
    dist.destroy_process_group()


def test_an_unread_mismatch_fails_the_process_at_its_exit(tmp_path: Path) -> None:
    program = f"""
import sys, torch, torch.distributed as dist
rank = int(sys.argv[1])
dist.init_process_group("oxccl", init_method="file://{tmp_path}/store", rank=rank, world_size=2)
dist.all_reduce(torch.ones(1 + rank), async_op=True)
"""
    environment = {**os.environ, "NCCL_SOCKET_IFNAME": "lo"}
    commands = [[sys.executable, "-c", program, rank] for rank in "01"]
    for process in [subprocess.Popen(it, env=environment, stderr=subprocess.PIPE, text=True) for it in commands]:
        assert "differs between ranks" in process.communicate(timeout=TIMEOUT)[1] and process.returncode == 1


def test_a_forked_child_is_refused(new_rank: Rank) -> None:
    new_rank.join_torch()
    data = torch.ones(1)
    dist.all_reduce(data, async_op=True).wait()
    if (child := os.fork()) == 0:
        refusals = 0
        try:
            for is_async in (False, True):
                with pytest.raises(oxccl.InvalidUsageError, match="forked"):
                    dist.all_reduce(data, async_op=is_async)
                refusals += 1
        finally:
            os._exit(refusals)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    dist.all_reduce(data)
    assert data.item() == 16
