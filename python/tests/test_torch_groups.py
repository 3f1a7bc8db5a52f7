"""Overlap, sends and receives, sub-groups, and the failures and ends of process groups."""

import ctypes
import logging.handlers
import os
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import DIES_ON_PURPOSE, PATIENCE, TIMEOUT, Rank
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import oxccl
from oxccl._torch.link import channel_blocks
from oxccl._torch.worker import Worker

LARGE = 3_000_000
SHORT = timedelta(milliseconds=200)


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


def test_asynchronous_calls_need_no_gil(cpu_rank: Rank) -> None:
    cpu_rank.join_torch()
    me, group, pipe = cpu_rank.number, dist.new_group(), f"{cpu_rank.folder}/pipe"
    data, strided, bits = torch.ones(LARGE), torch.ones(2, 3).T, torch.tensor([1 << me])
    parts, entries, received = [torch.zeros(1) for _ in range(3)], torch.ones(2).to_sparse(), torch.zeros(LARGE)
    from_any, bucket = torch.full((LARGE,), me), mock.Mock(buffer=torch.full((2,), 3.0 * me).detach)
    if me == 0:
        os.mkfifo(pipe)
        end = os.open(pipe, os.O_RDWR)
    else:
        cpu_rank.await_flag("holds the GIL")
    works = [
        dist.all_reduce(data, group=group, async_op=True),
        dist.all_reduce(data, group=group, async_op=True),
        dist.all_reduce(strided, group=group, async_op=True).get_future(),
        dist.all_reduce(strided, dist._make_nccl_premul_sum(2.0), group=group, async_op=True),
        fp16_compress_hook(group, bucket),
        dist.all_reduce(bits, dist.ReduceOp.BOR, group=group, async_op=True),
        dist.all_reduce(bits, group=group, async_op=True),
        dist.all_gather(parts, torch.ones(1) * me, group=group, async_op=True),
        dist.reduce_scatter(parts[2], parts, group=group, async_op=True),
        dist.all_reduce(entries, group=group, async_op=True),
        dist.all_reduce(entries, group=group, async_op=True),
        dist.isend(torch.ones(LARGE), cpu_rank.next, group=group, tag=1),
        dist.irecv(received, cpu_rank.previous, group=group, tag=1),
        dist.barrier(group, async_op=True),
    ]
    if me == 0:
        works.append(dist.irecv(from_any, group=group, tag=2))
    elif me == 1:
        works.append(dist.isend(from_any, 0, group=group, tag=2))
    if me == 0:
        # These calls keep the GIL, and the second returns only once a peer has all its results.
        libc = ctypes.PyDLL(None)
        libc.mkdir(f"{cpu_rank.folder}/holds the GIL".encode(), 0o700)
        libc.read(end, ctypes.create_string_buffer(1), 1)
        os.close(end)
    for work in works:
        work.wait()
    if me == 1:
        Path(pipe).write_text("!")
    results = [data, strided, bucket.buffer(), bits, parts[1], parts[2], entries.to_dense(), received]
    assert [it.unique().item() for it in results] == [9, 18, 3, 21, 1, 3 * me, 9, 1]
    assert from_any.unique().item() == max(me, 1)
    dist.barrier()
    dist.destroy_process_group(group)


def test_a_call_meets_what_earlier_ones_have_written(cpu_rank: Rank) -> None:
    cpu_rank.join_torch()
    square, parts, other = torch.ones(2, 2), [torch.zeros(2, 2) for _ in range(3)], torch.ones(1)
    entries = torch.ones(2).to_sparse()
    if cpu_rank.number > 0:
        cpu_rank.await_flag("all started")
    for tensor in (square, square.T, other, square, entries):
        dist.all_reduce(tensor, async_op=True)
    dist.all_reduce(entries, dist.ReduceOp.AVG, async_op=True)
    last = dist.all_reduce(entries, async_op=True)
    dist.all_gather(parts, square, async_op=True)
    dist.all_reduce(parts[1], async_op=True)
    cpu_rank.flag("all started")
    dist.all_reduce(parts[2])
    last.wait()
    assert [it.unique().item() for it in (*parts, other, entries.to_dense())] == [27, 81, 81, 3, 9]


def test_a_callbacks_call_has_one_place_on_all_ranks(cpu_rank: Rank) -> None:
    cpu_rank.join_torch()
    inner, later = torch.ones(2), torch.ones(3)
    # Rank 0 makes the later call ahead of the callback's, and the others behind it.
    if cpu_rank.number > 0:
        cpu_rank.await_flag("made the later call")
    first = torch.futures.collect_all([dist.all_reduce(torch.ones(1), async_op=True).get_future()])
    future = first.then(lambda _: dist.all_reduce(inner))
    if cpu_rank.number > 0:
        future.wait()
    work = dist.all_reduce(later, async_op=True)
    cpu_rank.flag("made the later call")
    assert work.wait() and (inner.tolist(), later.tolist()) == ([3] * 2, [3] * 3)


def test_callbacks_keep_their_order_if_the_first_runs_at_once(cpu_rank: Rank) -> None:
    cpu_rank.join_torch()
    data, works = torch.ones(1), []
    first = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    first.wait()
    if cpu_rank.number > 0:
        cpu_rank.await_flag("gave both callbacks")
    second = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    first.then(lambda _: works.append(dist.all_reduce(data, async_op=True)))
    last = second.then(lambda _: works.append(dist.all_reduce(data, dist.ReduceOp.PRODUCT, async_op=True)))
    cpu_rank.flag("gave both callbacks")
    last.wait()
    assert all(work.wait() for work in works) and data.item() == 27


def test_a_long_queue_of_calls_on_one_sparse_tensor(cpu_rank: Rank) -> None:
    cpu_rank.join_torch()
    entries = torch.ones(2, dtype=torch.int64).to_sparse()
    if cpu_rank.number > 0:
        cpu_rank.await_flag("queued them")
    # Rank 0 awaits all earlier results in each call, rank 1 every other, and rank 2 none.
    for number in range(30):
        work = dist.all_reduce(entries, async_op=True)
        if cpu_rank.number > 1 - number % 2:
            work.wait()
    cpu_rank.flag("queued them")
    assert work.wait() and entries.to_dense().tolist() == [3**30] * 2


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


def test_receives_from_any_rank(cpu_rank: Rank) -> None:
    cpu_rank.join_torch()
    me, others = cpu_rank.number, set(range(1, cpu_rank.size))
    # In the first round the senders are new to the receiver, and in the second they are not.
    for length in (1, 100_000):
        if me > 0:
            for tag in (7, 8, 9):
                dist.send(torch.full((length,), 10 * me + tag), 0, tag=length + tag)
            continue
        for tag in (9, 7):
            tensors = [torch.zeros(length, dtype=torch.int64) for _ in others]
            works = [dist.irecv(tensor, tag=length + tag) for tensor in tensors]
            senders = [work._source_rank() for work in works if work.wait()]
            assert set(senders) == others and [it.unique().item() for it in tensors] == [
                10 * it + tag for it in senders
            ]
        for sender in others:
            dist.recv(tensors[0], sender, tag=length + 8)
            assert tensors[0].unique().item() == 10 * sender + 8


def test_a_rank_can_send_to_itself(cpu_rank: Rank) -> None:
    cpu_rank.join_torch()
    received = torch.zeros(2)
    operations = [
        dist.P2POp(dist.irecv, received, cpu_rank.number),
        dist.P2POp(dist.isend, torch.ones(2), cpu_rank.number),
    ]
    assert all(work.wait() for work in dist.batch_isend_irecv(operations)) and received.tolist() == [1, 1]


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


def test_a_timeout_can_be_changed_and_names_the_missing_rank(cpu_rank: Rank) -> None:
    cpu_rank.join_torch()
    group = dist.new_group()
    if cpu_rank.number != 2:
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        cpu_rank.flag(f"waits {cpu_rank.number}")
        for other in (0, 1):
            cpu_rank.await_flag(f"waits {other}")
        group.set_timeout(SHORT)
        with pytest.raises(oxccl.RankTimeoutError, match="timeout has passed") as caught:
            work.wait(timedelta(seconds=TIMEOUT / 4))
        assert 2 in caught.value.ranks and isinstance(caught.value, dist.DistBackendError)
    dist.barrier()
    dist.destroy_process_group(group)


@pytest.mark.parametrize("source", [1, None])
def test_a_receive_can_be_tried_again_after_a_timeout(cpu_rank: Rank, source: int | None) -> None:
    cpu_rank.join_torch()
    group, first, second = dist.new_group(), torch.zeros(2), torch.zeros(2)
    if cpu_rank.number == 0:
        group.set_timeout(SHORT)
        with pytest.raises(oxccl.RankTimeoutError) as caught:
            dist.recv(first, source, group=group)
        assert caught.value.ranks == ((1,) if source else ())
        group.set_timeout(PATIENCE)
    dist.barrier()
    if cpu_rank.number == 0:
        assert dist.recv(second, source, group=group) == 1
        assert (first.tolist(), second.tolist()) == ([0, 0], [1, 1])
    elif cpu_rank.number == 1:
        dist.send(torch.ones(2), 0, group=group)
    dist.destroy_process_group(group)


def test_a_split(rank: Rank) -> None:
    rank.join_torch()
    world = dist.group.WORLD
    # PyTorch splits only on a machine with a GPU, and only a default group that has been given one.
    gpu = rank.device if rank.device.type == "cuda" else torch.device("cuda", 0)
    with mock.patch.object(torch.accelerator, "is_available", lambda: True):
        world.eager_connect_single_device(gpu)
        try:
            group = dist.split_group(split_ranks=[[0, 2]], group_desc="ends")
            unrelated = dist.new_group([0, 1])
        finally:
            world.bound_device_id = None
    if rank.number != 2:
        dist.destroy_process_group(unrelated)
    if rank.number == 1:
        assert not isinstance(group, dist.ProcessGroup)
        return
    data = torch.tensor([rank.number + 1], device=rank.device)
    dist.all_reduce(data, group=group)
    assert (data.item(), group.group_desc, dist.get_process_group_ranks(group)) == (4, "ends", [0, 2])
    dist.destroy_process_group(group)


@pytest.mark.parametrize("is_dead", [False, True])
def test_survivors_shrink_the_default_group(new_rank: Rank, is_dead: bool) -> None:
    new_rank.join_torch()
    data = torch.tensor([new_rank.number])
    if new_rank.number == 1:
        for other in (0, 2, 3):
            new_rank.await_flag(f"{'joined' if is_dead else 'shrunk'} {other}")
        os._exit(DIES_ON_PURPOSE)
    work = dist.all_reduce(torch.ones(1), async_op=True)
    new_rank.flag(f"joined {new_rank.number}")
    if is_dead:
        with pytest.raises(dist.DistError):
            work.wait()
    else:
        work.get_future()
    group = dist.shrink_group([1], shrink_flags=0 if is_dead else dist.distributed_c10d.SHRINK_ABORT)
    new_rank.flag(f"shrunk {new_rank.number}")
    assert group is dist.group.WORLD and (dist.get_rank(), dist.get_world_size()) == (max(new_rank.number - 1, 0), 3)
    work = dist.all_reduce(data, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    sent = dist.isend(data + dist.get_rank(), (dist.get_rank() + 1) % 3)
    received = torch.zeros_like(data)
    assert dist.recv(received) == received.item() - 5 == (dist.get_rank() - 1) % 3 and sent.wait()
    dist.barrier(dist.new_group())
    dist.destroy_process_group()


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
    # DDP is left in order, so the next step fails for the same reason.
    for _ in range(2):
        with pytest.raises(dist.DistBackendError, match="rank 3") as failure:
            model(data).sum().backward()
        assert isinstance(failure.value, oxccl.RemoteError) and failure.value.ranks == (3,)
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
            # The peer may have been the first to leave.
            with pytest.raises((oxccl.AbortedError, oxccl.RemoteError)):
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
