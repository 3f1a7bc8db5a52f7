"""What shows a job's calls, and what finds the rank that is out of step."""

import json
import logging.handlers
import os
import pickle
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import PATIENCE, Rank
from test_torch_calls import CALLS, Caller

import oxccl


def test_sequence_numbers_count_collectives(rank: Rank) -> None:
    rank.join_torch()
    world, data = dist.group.WORLD, torch.ones(1, device=rank.device)
    before = world._get_sequence_number_for_group()
    dist.all_reduce(data)
    sent = dist.isend(data, rank.next)
    dist.recv(data.clone(), rank.previous)
    work = dist.barrier(async_op=True)
    assert sent.wait() and work.wait()
    assert work._get_sequence_number() == world._get_sequence_number_for_group() == before + 2


def test_calls_show_in_the_profiler(cpu_rank: Rank) -> None:
    cpu_rank.join_torch()
    with torch.profiler.profile(record_shapes=True) as profile:
        if cpu_rank.number > 0:
            cpu_rank.await_flag("profiled")
        work = dist.broadcast(torch.ones(4), 1, async_op=True)
        with torch.profiler.record_function("meanwhile"):
            pass
        cpu_rank.flag("profiled")
        work.wait()
        dist.all_reduce(torch.ones(2, 3))
        sent = dist.isend(torch.ones(5), cpu_rank.next)
        dist.recv(torch.ones(5), cpu_rank.previous)
        sent.wait()
    events = {event.name: event for event in profile.events()}
    shapes = {name: event.input_shapes for name, event in events.items() if name.startswith("oxccl:")}
    assert shapes == {"oxccl:broadcast": [[4]], "oxccl:all_reduce": [[2, 3]], "oxccl:send": [[5]], "oxccl:recv": [[5]]}
    if cpu_rank.number == 0:
        ends = [events[name].time_range.end for name in ("meanwhile", "oxccl:broadcast", "oxccl:all_reduce")]
        assert ends == sorted(ends)


def test_a_monitored_barrier_names_the_missing_ranks(cpu_rank: Rank) -> None:
    cpu_rank.join_torch()
    group = dist.new_group([1, 2], group_desc="pair")
    for _ in range(2):
        dist.monitored_barrier(timeout=PATIENCE)
    if cpu_rank.number > 0:
        # The missing rank is the one that would give the verdict, and it gets the other's when it comes.
        if cpu_rank.number == 1:
            cpu_rank.await_flag("gave up")
        with pytest.raises(oxccl.RankTimeoutError, match=r"'pair'.* Rank 0 \(global rank 1\) failed to pass") as caught:
            dist.monitored_barrier(group, timedelta(milliseconds=50))
        cpu_rank.flag("gave up")
        assert caught.value.ranks == (0,)
        dist.monitored_barrier(group, PATIENCE)
        dist.destroy_process_group(group)


def test_a_monitored_barrier_works_where_pytorch_keeps_it_for_gloo(cpu_rank: Rank) -> None:
    def only_for_gloo(group: dist.ProcessGroup, *_: object) -> str:
        assert dist.get_backend(group) == dist.Backend.GLOO
        return "theirs"

    gloo = cpu_rank.gloo
    with (
        mock.patch.object(dist.distributed_c10d, "monitored_barrier", only_for_gloo),
        mock.patch.object(dist, "monitored_barrier"),
    ):
        dist.destroy_process_group(dist.new_group())
        assert [dist.monitored_barrier(group, PATIENCE) for group in (None, gloo)] == [None, "theirs"]


def test_the_detail_level_compares_shapes(rank: Rank) -> None:
    rank.join_torch()
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    group = dist.new_group(group_desc="checked")
    dist.set_debug_level(dist.DebugLevel.OFF)
    with pytest.raises(
        oxccl.InvalidUsageError, match=r"ranks 0, 2: call 1, all_reduce\(\[2, 3\].*\n.*1: .*\[3, 2\]"
    ) as caught:
        dist.all_reduce(torch.ones((3, 2) if rank.number == 1 else (2, 3), device=rank.device), group=group)
    assert caught.value.ranks == (1,)
    for call in CALLS.values():
        call(Caller(rank, group, rank.device, torch.float32, is_async=False))
    dist.destroy_process_group(group)


@pytest.mark.parametrize("ending", ["timeout", "monitored barrier"])
def test_the_flight_recorder_shows_the_rank_that_is_behind(new_rank: Rank, ending: str) -> None:
    from torch.distributed.flight_recorder import fr_trace

    folder = Path(new_rank.folder) / "dumps"
    os.environ.update(TORCH_FR_BUFFER_SIZE="100", TORCH_FR_DUMP_TEMP_FILE=f"{folder}/rank_")
    written = logging.handlers.BufferingHandler(10)
    logging.getLogger("oxccl").addHandler(written)
    new_rank.join_torch()
    for is_async, call in enumerate(CALLS.values()):
        call(Caller(new_rank, None, "cpu", torch.float32, bool(is_async % 2)))
    c10d = torch._C._distributed_c10d
    first, *rest = pickle.loads(c10d._dump_fr_trace())["entries"]
    assert (first["input_sizes"], first["input_dtypes"], first["process_group"]) == (
        [[3, 5]],
        ["Float"],
        ("0", "default_pg"),
    )
    assert __file__ in [frame["filename"] for frame in first["frames"]]
    assert [(it["collective_seq_id"], it["state"]) for it in rest] == [
        (n + 2, "completed") for n in range(len(CALLS) - 1)
    ]
    assert not json.loads(c10d._dump_fr_trace_json(onlyActive=True))["entries"]

    if new_rank.number != 2:
        work = dist.all_reduce(torch.ones(7), async_op=True)
    new_rank.flag(f"ready {new_rank.number}")
    for other in range(new_rank.size):
        new_rank.await_flag(f"ready {other}")
    # The barrier leaves the communicator whole, as a failure on the GPU does, so only the store tells the others.
    if new_rank.number == 0 and ending == "monitored barrier":
        with pytest.raises(oxccl.RankTimeoutError):
            dist.monitored_barrier(timeout=timedelta(milliseconds=10))
    elif new_rank.number != 2 and ending == "timeout":
        dist.group.WORLD.set_timeout(timedelta(milliseconds=100))
        with pytest.raises(oxccl.RankTimeoutError):
            work.wait()
    while not any("dump is in" in record.getMessage() for record in written.buffer):
        time.sleep(0.005)
    new_rank.flag(f"dumped {new_rank.number}")
    for other in range(new_rank.size):
        new_rank.await_flag(f"dumped {other}")
    if new_rank.number == 0:
        with mock.patch.object(logging.Logger, "handle") as handle:
            fr_trace.main([str(folder)])
        report = "\n".join(call.args[0].getMessage() for call in handle.call_args_list)
        assert "missing ranks: {2}" in report and "[[7]]" in report and "mismatch" not in report.lower(), report
