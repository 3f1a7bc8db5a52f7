"""The sizes and the timing of the benchmarks that run dispatch and combine beside another library's."""

import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist

HIDDEN, TOP_K, CALLS, ROUNDS = 7168, 8, 10, 7
MOST_DECODE_TOKENS = 256


def microseconds(step: Callable[[], object], is_captured: bool) -> float:
    """The median over some batches, on the slowest rank."""

    def batch() -> None:
        for _ in range(CALLS):
            step()

    run, times = batch, []
    if is_captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            batch()
        run = graph.replay
    for _ in range(ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        dist.barrier()
        # A first batch lines the GPUs up.
        run()
        start.record()
        run()
        end.record()
        end.synchronize()
        slowest = torch.tensor(1000 * start.elapsed_time(end) / CALLS)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        times.append(slowest.item())
    return statistics.median(times)
