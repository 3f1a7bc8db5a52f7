"""Each call of torch.distributed against Gloo's result, or against the plain one where Gloo has none."""

import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import Rank
from torch import Tensor
from torch.distributed import ReduceOp

import oxccl


class Caller:
    """Makes a rank's tensors and calls, on one group."""

    def __init__(self, rank: Rank, group: Any, device: Any, dtype: torch.dtype, is_async: bool) -> None:
        self.me, self.size, self.group = rank.number, rank.size, group
        self.device, self.dtype, self.is_async = device, dtype, is_async
        self.random = torch.Generator().manual_seed(rank.number)

    def data(self, *shape: int) -> Tensor:
        return torch.randint(0, 4, shape, generator=self.random).to(self.device, self.dtype)

    def parts(self, *shape: int) -> list[Tensor]:
        return [self.data(*shape) for _ in range(self.size)]

    def __call__(self, function: Callable[..., Any], *arguments: Any, out: int = 0, **options: Any) -> Any:
        work = function(*arguments, group=self.group, async_op=self.is_async, **options)
        if self.is_async:
            work.wait()
        return arguments[out]


def uneven_all_to_all(c: Caller) -> Tensor:
    sent, received = [(c.me + peer) % 3 for peer in range(c.size)], [(peer + c.me) % 3 for peer in range(c.size)]
    return c(dist.all_to_all_single, c.data(sum(received), 2), c.data(sum(sent), 2), received, sent)


def reduce(c: Caller) -> Tensor | None:
    result = c(dist.reduce, c.data(7), 1)
    return result if c.me == 1 else None


CALLS: dict[str, Callable[[Caller], Any]] = {
    "all_reduce": lambda c: c(dist.all_reduce, c.data(3, 5)),
    "all_reduce_large": lambda c: c(dist.all_reduce, c.data(300_001)),
    "all_reduce_scalar": lambda c: c(dist.all_reduce, c.data()),
    "all_reduce_empty": lambda c: c(dist.all_reduce, c.data(0)),
    "all_reduce_transposed": lambda c: c(dist.all_reduce, c.data(3, 5).T),
    "all_reduce_product": lambda c: c(dist.all_reduce, c.data(9), ReduceOp.PRODUCT),
    "all_reduce_min": lambda c: c(dist.all_reduce, c.data(9), ReduceOp.MIN),
    "all_reduce_max": lambda c: c(dist.all_reduce, c.data(9), ReduceOp.MAX),
    "all_reduce_coalesced": lambda c: c(dist.all_reduce_coalesced, [c.data(3), c.data(2, 4)]),
    "reduce": reduce,
    "broadcast": lambda c: c(dist.broadcast, c.data(4, 2), 2),
    "all_gather": lambda c: c(dist.all_gather, c.parts(2, 3), c.data(2, 3)),
    "all_gather_into_tensor": lambda c: c(dist.all_gather_into_tensor, c.data(c.size * 2, 3), c.data(2, 3)),
    "all_gather_coalesced": lambda c: c(
        dist.all_gather_coalesced, [[c.data(2), c.data(3)] for _ in range(c.size)], [c.data(2), c.data(3)]
    ),
    "reduce_scatter": lambda c: c(dist.reduce_scatter, c.data(4), c.parts(4)),
    "reduce_scatter_tensor": lambda c: c(dist.reduce_scatter_tensor, c.data(2, 3), c.data(c.size * 2, 3)),
    "gather": lambda c: c(dist.gather, c.data(5), c.parts(5) if c.me == 1 else None, 1, out=1),
    "scatter": lambda c: c(dist.scatter, c.data(5), c.parts(5) if c.me == 2 else None, 2),
    "all_to_all_single": lambda c: c(dist.all_to_all_single, c.data(c.size * 2, 2), c.data(c.size * 2, 2)),
    "all_to_all_single_uneven": uneven_all_to_all,
}


def compare_with_gloo(rank: Rank, call: Callable[[Caller], Any], dtype: torch.dtype) -> None:
    wanted = call(Caller(rank, rank.gloo, "cpu", dtype, is_async=False))
    for is_async in (False, True):
        got = call(Caller(rank, None, rank.device, dtype, is_async))
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_gloos_result(rank: Rank, name: str) -> None:
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        compare_with_gloo(rank, CALLS[name], dtype)


def test_other_types_give_gloos_result(rank: Rank) -> None:
    for name in ("all_reduce_min", "all_reduce_max", "broadcast", "all_gather", "all_to_all_single_uneven"):
        compare_with_gloo(rank, CALLS[name], torch.bool)
    for name in ("all_reduce", "all_gather", "all_to_all_single"):
        compare_with_gloo(rank, CALLS[name], torch.complex64)
    for op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR):
        compare_with_gloo(rank, lambda c, op=op: c(dist.all_reduce, c.data(20), op), torch.int32)  # type: ignore[misc]
        compare_with_gloo(rank, lambda c, op=op: c(dist.reduce_scatter, c.data(4), c.parts(4), op), torch.int32)  # type: ignore[misc]


def sparse(c: Caller, entries: int, sparse_dims: int) -> Tensor:
    """It has some indices twice."""
    shape = (4, 4, 3)
    indices = c.data(sparse_dims, entries).long()
    return torch.sparse_coo_tensor(indices, c.data(entries, *shape[sparse_dims:]), shape, check_invariants=True)


def test_a_sparse_allreduce_gives_gloos_result(rank: Rank) -> None:
    for dtype, entries, dims in [(torch.float32, 5, 1), (torch.float64, 0, 1), (torch.int64, 9, 2)]:
        compare_with_gloo(rank, lambda c, n=entries, d=dims: c(dist.all_reduce, sparse(c, n * c.me, d)), dtype)  # type: ignore[misc]
    mean = torch.eye(3, device=rank.device, dtype=torch.bfloat16)[rank.number].mul(6).to_sparse()
    dist.all_reduce(mean, ReduceOp.AVG)
    assert mean.to_dense().tolist() == [2, 2, 2]
    with pytest.raises(oxccl.InvalidUsageError, match=r"has a sparse torch.float32\[[23]\]"):
        dist.all_reduce(torch.ones(3 if rank.number else 2, device=rank.device).to_sparse())


def full(rank: Rank, length: int, value: Any) -> Tensor:
    return torch.full((length,), value, device=rank.device)


def test_operators_that_gloo_lacks(rank: Rank) -> None:
    rank.join_torch()
    flags, mean, scaled = full(rank, 1, rank.number > 0), full(rank, 1, float(rank.number)), full(rank, 1, 0.0)
    given = full(rank, rank.size, 8.0)
    dist.all_reduce(flags)
    dist.all_reduce(mean, ReduceOp.AVG)
    dist.reduce_scatter_tensor(scaled, given, dist._make_nccl_premul_sum(0.25))
    assert (flags.view(torch.uint8).item(), mean.item(), scaled.item(), given.tolist()) == (1, 1, 6, [8] * 3)


@pytest.mark.parametrize("is_async", [False, True])
def test_views_with_gaps_are_scaled_and_written_in_place(rank: Rank, is_async: bool) -> None:
    rank.join_torch()
    for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.complex64):
        for view in (lambda it: it[1:, ::2, :, :3].transpose(0, 1), lambda it: it[..., 1], lambda it: it[:0, ::2]):
            whole = torch.arange(120, device=rank.device).remainder(23).view(3, 4, 1, 5, 2).to(dtype)
            wanted = whole.clone()
            view(wanted).mul_(1.5)
            Caller(rank, None, rank.device, dtype, is_async)(
                dist.all_reduce, view(whole), dist._make_nccl_premul_sum(0.5)
            )
            assert torch.equal(whole, wanted)
    with pytest.raises(oxccl.InvalidArgumentError, match="resolve_neg"):
        dist.all_reduce(whole.conj().imag, async_op=is_async)


def test_all_to_all_single_keeps_rows_whole(rank: Rank) -> None:
    rank.join_torch()
    uneven, even = torch.ones(2, 3, device=rank.device), torch.ones(6, device=rank.device)
    for is_async in (False, True):
        with pytest.raises(oxccl.InvalidArgumentError, match="input's 2 rows do not divide evenly among 3"):
            dist.all_to_all_single(even, uneven, async_op=is_async)
        with pytest.raises(oxccl.InvalidArgumentError, match="output's 2 rows do not divide evenly among 3"):
            dist.all_to_all_single(uneven, even, async_op=is_async)
        with pytest.raises(oxccl.InvalidArgumentError, match="does not split the input's 6 rows"):
            dist.all_to_all_single(even.clone(), even, [2, 2, 2], [1, 1, 1], async_op=is_async)
    dist.all_to_all_single(even, full(rank, 6, float(rank.number)))
    assert even.tolist() == [0, 0, 1, 1, 2, 2]


def test_uneven_lists(rank: Rank) -> None:
    rank.join_torch()
    me, ranks = rank.number, range(rank.size)
    gathered = [full(rank, peer, 0) for peer in ranks]
    dist.all_gather(gathered, full(rank, me, me))
    assert [part.tolist() for part in gathered] == [[], [1], [2, 2]]
    reduced = full(rank, me, 0)
    dist.reduce_scatter(reduced, gathered)
    assert reduced.tolist() == [3 * me] * me
    received = [full(rank, peer + 2 * me, 0) for peer in ranks]
    dist.all_to_all(received, [full(rank, me + 2 * peer, 10 * me + peer) for peer in ranks])
    assert [part.tolist() for part in received] == [[10 * peer + me] * (peer + 2 * me) for peer in ranks]


@pytest.mark.parametrize("names_device", [False, True])
def test_coalescing_blocks(rank: Rank, names_device: bool) -> None:
    rank.join_torch()
    parts = [full(rank, length, rank.number) for length in (1, 2)]
    wholes = [full(rank, 3 * length, 0) for length in (1, 2)]
    steps = [(dist.all_gather_into_tensor, wholes, parts), (dist.reduce_scatter_tensor, parts, wholes)]
    for call, *lists in [*steps, (dist.all_reduce, wholes)]:
        with dist._coalescing_manager(device=rank.device if names_device else None, async_ops=True) as block:
            for arguments in zip(*lists, strict=True):
                call(*arguments)
        block.wait()
    assert [part.tolist() for part in parts] == [[3 * rank.number], [3 * rank.number] * 2]
    assert [whole.tolist() for whole in wholes] == [[0, 3, 6], [0, 0, 3, 3, 6, 6]]


def test_functional_collectives(rank: Rank) -> None:
    rank.join_torch()
    world, data = dist.group.WORLD, full(rank, 3, float(rank.number))
    assert functional.all_reduce(data, "avg", world).tolist() == [1] * 3
    assert functional.all_gather_tensor(data[:1], 0, world).tolist() == [0, 1, 2]
    assert functional.reduce_scatter_tensor(data, "sum", 0, world).tolist() == [3]
    assert functional.all_to_all_single(data, None, None, world).tolist() == [0, 1, 2]
    pending = functional.all_reduce(data, "sum", world)
    dist.all_reduce(pending)
    assert pending.tolist() == [9] * 3


def test_objects(rank: Rank) -> None:
    rank.join_torch()
    me = rank.number
    gathered, shared, mine, sent = [None] * 3, [{"from": me}], [None], [f"from {me}"]
    dist.all_gather_object(gathered, "x" * me)
    dist.broadcast_object_list(shared, 1)
    dist.scatter_object_list(mine, ["a", ["b"], 3], 0)
    assert (gathered, shared, mine) == (["", "x", "xx"], [{"from": 1}], [["a", ["b"], 3][me]])
    dist.gather_object(me, gathered if me == 0 else None, 0)
    if me == 0:
        dist.recv_object_list(sent, 2)
        assert (gathered, sent) == ([0, 1, 2], ["from 2"])
    elif me == 2:
        dist.send_object_list(sent, 0)


def test_parameters_and_inference_tensors(rank: Rank) -> None:
    rank.join_torch()
    parameter = torch.nn.Parameter(torch.ones(2, 3, device=rank.device).T)
    dist.all_reduce(parameter)
    with torch.inference_mode():
        parts = [full(rank, 1, 0) for _ in range(3)]
        dist.all_gather(parts, full(rank, 1, rank.number), async_op=True).wait()
    assert (parameter.unique().tolist(), torch.cat(parts).tolist()) == ([3], [0, 1, 2])


def test_what_is_not_supported_says_so(cpu_rank: Rank) -> None:
    cpu_rank.join_torch()
    refused: dict[str, Callable[[], Any]] = {
        "dense tensors": lambda: dist.broadcast(torch.ones(2).to_sparse(), 0),
        "not with MAX": lambda: dist.all_reduce(torch.ones(2).to_sparse(), ReduceOp.MAX),
        "the peer is 3": lambda: dist.group.WORLD.send([torch.ones(2)], 3, 0),
        "must be positive": lambda: dist.group.WORLD.set_timeout(timedelta(0)),
        "holds torch.int16": lambda: dist.all_reduce(torch.ones(2, dtype=torch.int16), async_op=True),
        "list has 2 tensors": lambda: dist.all_gather([torch.ones(1)] * 2, torch.ones(1)),
        "no BOR of torch.float32": lambda: dist.all_reduce(torch.ones(2), ReduceOp.BOR),
        "this is on meta": lambda: dist.all_reduce(torch.ones(2, device="meta")),
    }
    for message, call in refused.items():
        with pytest.raises(oxccl.InvalidArgumentError, match=message) as caught:
            call()
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), dist.DistError)
    dist.barrier()


def test_the_groups_own_short_forms(cpu_rank: Rank) -> None:
    cpu_rank.join_torch()
    group, data = dist.group.WORLD, torch.tensor([cpu_rank.number])
    group.broadcast(data, 2).wait()
    group.allreduce(data).wait()
    group.allreduce([data], ReduceOp.PRODUCT).wait()
    group.barrier().wait()
    assert (data.item(), group.name()) == (6**3, "oxccl")
