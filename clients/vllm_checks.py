"""vLLM's own binding, pynccl, as its workers use it."""

import os
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator

from rank import check, expect_oxccl_in_log, place
from torch_world import DEVICE, NEXT, PREVIOUS, RANK, SIZE, blank, data, expect_equal, mine, stacked

COUNT = 4096 * SIZE


@cache
def world() -> Any:
    dist.init_process_group("gloo", store=dist.FileStore(str(place.folder / "store"), SIZE), rank=RANK, world_size=SIZE)
    return PyNcclCommunicator(dist.group.WORLD, DEVICE, os.environ["LD_PRELOAD"])


@check
def collectives() -> None:
    comm, total = world(), stacked(COUNT).sum(0)
    expect_oxccl_in_log()
    expect_equal(comm.all_reduce(mine(COUNT).bfloat16()), total)
    comm.all_gather(gathered := blank(COUNT * SIZE), mine(COUNT))
    expect_equal(gathered, stacked(COUNT))
    comm.reduce_scatter(share := blank(4096), mine(COUNT))
    expect_equal(share, total.view(SIZE, -1)[RANK])
    comm.broadcast(heard := mine(COUNT), SIZE - 1)
    expect_equal(heard, data(SIZE - 1, COUNT))


@check
def uneven_groups() -> None:
    sizes = [100 * (rank + 1) for rank in range(SIZE)]
    world().all_gatherv(gathered := blank(sum(sizes)), mine(sizes[RANK]), sizes)
    expect_equal(gathered, torch.cat([data(rank, size) for rank, size in enumerate(sizes)]))
    world().reduce_scatterv(share := blank(sizes[RANK]), mine(sum(sizes)), sizes)
    expect_equal(share, stacked(sum(sizes)).sum(0).split(sizes)[RANK])
    sent, received = mine(COUNT), blank(COUNT)
    world().group_start()
    world().send(sent, NEXT)
    world().recv(received, PREVIOUS)
    world().group_end()
    expect_equal(received, data(PREVIOUS, COUNT))


@check
def a_graph_outlasts_sleep_mode() -> None:
    own, total, graph = mine(COUNT), blank(COUNT), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        world().all_reduce(own, total, stream=torch.cuda.current_stream())
    world().suspend()
    world().resume()
    graph.replay()
    expect_equal(total, stacked(COUNT).sum(0))
    world().destroy()
    dist.destroy_process_group()
