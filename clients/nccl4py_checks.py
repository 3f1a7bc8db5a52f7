"""nccl4py's host calls, its windows and its device communicator. PyTorch holds the buffers."""

import nccl.core as nccl
import torch

from nccl4py_world import world
from rank import check, expect, expect_oxccl_in_log
from torch_world import DEVICE, NEXT, PREVIOUS, RANK, SIZE, blank, data, expect_equal, mine, stacked

COUNT = 4096 * SIZE


def meet() -> None:
    world().allreduce(blank(1), blank(1), nccl.SUM)
    torch.cuda.synchronize()


@check
def collectives() -> None:
    comm, total, own = world(), stacked(COUNT).sum(0), slice(4096 * RANK, 4096 * (RANK + 1))
    expect_oxccl_in_log()
    comm.allreduce(mine(COUNT), summed := blank(COUNT), nccl.SUM)
    comm.reduce_scatter(mine(COUNT), share := blank(4096), nccl.SUM)
    comm.allgather(mine(COUNT), gathered := blank(COUNT * SIZE))
    comm.alltoall(mine(COUNT), swapped := blank(COUNT))
    comm.broadcast(mine(COUNT), heard := blank(COUNT), SIZE - 1)
    expect_equal(summed, total)
    expect_equal(share, total[own])
    expect_equal(gathered, stacked(COUNT))
    expect_equal(swapped, stacked(COUNT)[:, own])
    expect_equal(heard, data(SIZE - 1, COUNT))


@check
def transfers_and_split() -> None:
    sent, received = mine(COUNT), blank(COUNT)
    with nccl.group():
        world().send(sent, NEXT)
        world().recv(received, PREVIOUS)
    expect_equal(received, data(PREVIOUS, COUNT))
    half = world().split(RANK % 2, RANK)
    half.allreduce(sent, received, nccl.SUM)
    expect_equal(received, stacked(COUNT, ranks=range(RANK % 2, SIZE, 2)).sum(0))
    half.destroy()


@check
def windows_and_signals() -> None:
    memory = nccl.torch.empty(2 * COUNT, dtype=torch.float32, device=DEVICE)
    window = world().register_window(memory)
    memory[:COUNT] = mine(COUNT)
    meet()
    world().put_signal(memory[:COUNT], NEXT, window, COUNT)
    world().wait_signal(nccl.WaitSignalDesc(PREVIOUS))
    expect_equal(memory[COUNT:], data(PREVIOUS, COUNT))
    meet()
    window.close()


@check
def device_communicator() -> None:
    comm = world()
    expect(comm.device_api_support and comm.gin_type == nccl.NcclGinType.PROXY, f"{comm.properties}")
    wanted = nccl.NCCLDevCommRequirements(
        lsa_barrier_count=4,
        gin_signal_count=3,
        gin_connection_type=nccl.NcclGinConnectionType.FULL,
        resources=(nccl.LsaBarrierRequirement(comm.team_lsa, 2),),
    )
    resource = comm.create_dev_comm(wanted)
    made = resource.dev_comm
    got = (made.rank, made.n_ranks, made.lsa_size, made.gin_signal_count, resource.resource_handles[0].n_barriers)
    expect(got == (RANK, SIZE, comm.team_lsa.n_ranks, 3, 2), f"the fields are {got}")
    resource.close()
    comm.destroy()
