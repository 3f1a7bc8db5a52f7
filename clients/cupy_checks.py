"""The calls of CuPy's NcclCommunicator."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import cupy
import numpy as np
from cupy.cuda import nccl
from numpy.typing import NDArray

from rank import check, expect, expect_oxccl_in_log, from_first_rank, place

RANK, SIZE = place.rank, place.size
EVERYONE = range(SIZE)
ROOT = SIZE - 1
COUNTS = (1, 1001, 65536, 1_000_003)
FLOAT, SUM = nccl.NCCL_FLOAT32, nccl.NCCL_SUM
NO_COLOR = -1
INVALID_ARGUMENT = 4

GPU = STREAM = 0
if place.on_gpu:
    GPU = RANK % cupy.cuda.runtime.getDeviceCount()
    cupy.cuda.Device(GPU).use()
    _stream = cupy.cuda.Stream(non_blocking=True).use()
    STREAM = _stream.ptr


class Buffer:
    """A copy of an array on this rank's device."""

    def __init__(self, values: NDArray[Any]) -> None:
        array: Any = cupy.asarray(values, blocking=True) if place.on_gpu else np.copy(values)
        self._array = array
        self.address: int = getattr(array.data, "ptr", None) or array.ctypes.data

    def expect(self, wanted: NDArray[Any], tolerance: float = 0) -> None:
        got, wanted = cupy.asnumpy(self._array), wanted.ravel()
        wrong = np.flatnonzero(~np.isclose(got, wanted, rtol=tolerance, atol=0))
        first = wrong[:4]
        detail = f"at {first}: {got[first]} for {wanted[first]}"
        expect(len(wrong) == 0, f"{len(wrong)} of {got.size} x {got.dtype} are wrong, {detail}")


def data(rank: int, count: int) -> NDArray[np.float32]:
    """Whole numbers from 1 to 8, so that sums over 8 ranks are exact in every type."""
    return np.random.default_rng([rank, count]).integers(1, 9, count).astype(np.float32)


def stacked(count: int, ranks: Sequence[int] = EVERYONE) -> NDArray[np.float32]:
    return np.stack([data(rank, count) for rank in ranks])


def mine(count: int) -> Buffer:
    return Buffer(data(RANK, count))


def blank(count: int) -> Buffer:
    return Buffer(np.zeros(count, np.float32))


@cache
def world() -> Any:
    return nccl.NcclCommunicator(SIZE, from_first_rank("id", nccl.get_unique_id), RANK, nccl.NcclConfig())


@contextmanager
def group() -> Iterator[None]:
    nccl.groupStart()
    try:
        yield
    finally:
        nccl.groupEnd()


def try_communicator(comm: Any, members: Sequence[int]) -> None:
    """Expects a communicator of these ranks, in this order."""
    got = comm.rank_id(), comm.size()
    expect(got == (members.index(RANK), len(members)), f"rank and size are {got} among {members}")
    part, whole = mine(1001), blank(len(members) * 1001)
    comm.allGather(part.address, whole.address, 1001, FLOAT, STREAM)
    whole.expect(stacked(1001, members))
    comm.check_async_error()


@check
def oxccl_serves_the_bindings() -> str:
    try_communicator(world(), EVERYONE)
    expect_oxccl_in_log()
    expect(not place.on_gpu or world().device_id() == GPU, "device_id is wrong")
    return f"CuPy {cupy.__version__}, built for {nccl.get_build_version()}, running on {nccl.get_version()}"


@check
def all_reduce() -> None:
    for count in COUNTS:
        values, total = mine(count), blank(count)
        for output in (total, values):
            world().allReduce(values.address, output.address, count, FLOAT, SUM, STREAM)
            output.expect(stacked(count).sum(0))


@check
def all_reduce_operators() -> None:
    rows = stacked(1001)
    results = {"PROD": rows.prod(0), "MIN": rows.min(0), "MAX": rows.max(0), "AVG": rows.mean(0)}
    for name, wanted in results.items():
        values = mine(1001)
        world().allReduce(values.address, values.address, 1001, FLOAT, getattr(nccl, f"NCCL_{name}"), STREAM)
        values.expect(wanted, 1e-6)


@check
def all_reduce_types() -> None:
    for name in ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float64"):
        values = Buffer(data(RANK, 70_001).astype(name))
        world().allReduce(values.address, values.address, 70_001, getattr(nccl, f"NCCL_{name.upper()}"), SUM, STREAM)
        values.expect(stacked(70_001).sum(0))


@check
def reduce() -> None:
    for count in COUNTS:
        values, total = mine(count), blank(count)
        world().reduce(values.address, total.address, count, FLOAT, SUM, ROOT, STREAM)
        total.expect(stacked(count).sum(0) if RANK == ROOT else np.zeros(count))


@check
def broadcast_and_bcast() -> None:
    for count in COUNTS:
        values, copy = mine(count), blank(count)
        world().broadcast(values.address, copy.address, count, FLOAT, ROOT, STREAM)
        world().bcast(values.address, count, FLOAT, 0, STREAM)
        copy.expect(data(ROOT, count))
        values.expect(data(0, count))


@check
def all_gather() -> None:
    for count in COUNTS:
        part, whole = mine(count), blank(SIZE * count)
        world().allGather(part.address, whole.address, count, FLOAT, STREAM)
        whole.expect(stacked(count))


@check
def reduce_scatter() -> None:
    for count in COUNTS:
        whole, part = mine(SIZE * count), blank(count)
        world().reduceScatter(whole.address, part.address, count, FLOAT, SUM, STREAM)
        part.expect(stacked(SIZE * count).sum(0).reshape(SIZE, count)[RANK])


@check
def send_and_recv() -> None:
    for count in COUNTS:
        values = mine(count)
        if RANK == 0:
            world().send(values.address, count, FLOAT, ROOT, STREAM)
        elif RANK == ROOT:
            world().recv(values.address, count, FLOAT, 0, STREAM)
        values.expect(data(0 if RANK == ROOT else RANK, count))


@check
def nested_groups_of_mixed_calls() -> None:
    comm = world()
    for count in COUNTS:
        values, total, parts = mine(count), blank(count), [blank(count) for _ in EVERYONE]
        with group():
            for peer, part in enumerate(parts):
                with group():
                    comm.recv(part.address, count, FLOAT, peer, STREAM)
                    comm.send(values.address, count, FLOAT, peer, STREAM)
            comm.allReduce(values.address, total.address, count, FLOAT, SUM, STREAM)
        total.expect(stacked(count).sum(0))
        for peer, part in enumerate(parts):
            part.expect(data(peer, count))


@check
def split() -> None:
    backwards = world().commSplit(RANK % 2, -RANK, nccl.NcclConfig(split_share=1))
    try_communicator(backwards, EVERYONE[RANK % 2 :: 2][::-1])
    backwards.destroy()
    rest = world().commSplit(NO_COLOR if RANK == 0 else 7, 0)
    expect((rest is None) == (RANK == 0), "only a rank without a color gets no communicator")
    if rest is not None:
        try_communicator(rest, EVERYONE[1:])
        rest.destroy()


@check
def init_all() -> None:
    (alone,) = nccl.NcclCommunicator.initAll([GPU])
    try_communicator(alone, [RANK])
    alone.destroy()


@check
def a_bad_root_is_refused() -> None:
    values, status = mine(1), 0
    try:
        world().bcast(values.address, 1, FLOAT, SIZE, STREAM)
    except nccl.NcclError as error:
        status = error.status
    expect(status == INVALID_ARGUMENT, f"the status is {status}")
    try_communicator(world(), EVERYONE)


@check
def abort_ends_a_stuck_call() -> None:
    """Rank 0 makes a call that nobody joins, and aborts from another thread. The others must hear of it."""
    doomed, values = world().commSplit(0, RANK), mine(1001)
    if RANK == 0:
        timer = threading.Timer(0.3, doomed.abort)
        timer.start()
        # On the CPU the call itself waits, and so it fails.
        with suppress(nccl.NcclError):
            doomed.allReduce(values.address, values.address, 1001, FLOAT, SUM, STREAM)
        timer.join()
    else:
        expect(reports_an_error(doomed, seconds=5), "check_async_error shows nothing")
        doomed.abort()
    # This runs in the same stream, behind the aborted call.
    try_communicator(world(), EVERYONE)


def reports_an_error(comm: Any, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            comm.check_async_error()
        except nccl.NcclError:
            return True
        time.sleep(0.01)
    return False


@check
def destroy_completes_the_last_call() -> None:
    values = mine(COUNTS[-1])
    world().allReduce(values.address, values.address, COUNTS[-1], FLOAT, SUM, STREAM)
    world().destroy()
    values.expect(stacked(COUNTS[-1]).sum(0))
