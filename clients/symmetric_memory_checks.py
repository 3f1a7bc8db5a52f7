"""PyTorch's symmetric memory on its NCCL back end, whose kernels were built with NVIDIA's headers."""

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

from rank import check, expect_oxccl_in_log
from torch_world import DEVICE, NEXT, blank, data, expect_equal, join, leave, mine, stacked

COUNT = 8192

symmetric.set_backend("NCCL")


@check
def peers_buffers_and_kernels() -> None:
    join()
    dist.all_reduce(blank(1))
    expect_oxccl_in_log()
    name = dist.group.WORLD.group_name
    own = symmetric.empty(COUNT, dtype=torch.float32, device=DEVICE).copy_(mine(COUNT))
    handle = symmetric.rendezvous(own, name)
    dist.barrier()
    expect_equal(handle.get_buffer(NEXT, (COUNT,), torch.float32), data(NEXT, COUNT))
    expect_equal(torch.ops.symm_mem.one_shot_all_reduce(own, "sum", name), stacked(COUNT).sum(0))
    dist.all_reduce(own)
    expect_equal(own, stacked(COUNT).sum(0))
    del handle, own
    leave()
