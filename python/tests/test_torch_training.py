"""Training on several ranks against the same steps in one process."""

import copy
from collections.abc import Callable

import pytest
import torch
from ranks import Rank
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel


def ddp(model: nn.Sequential) -> nn.Module:
    return DistributedDataParallel(model, bucket_cap_mb=0.01)


def ddp_with_unused_parameters(model: nn.Sequential) -> nn.Module:
    return DistributedDataParallel(model, find_unused_parameters=True, gradient_as_bucket_view=True)


def fsdp2(model: nn.Sequential) -> nn.Module:
    mesh = init_device_mesh(next(model.parameters()).device.type, (torch.distributed.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def train(model: nn.Module, batches: torch.Tensor) -> list[torch.Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in batches:
        optimizer.zero_grad()
        (model(batch) - batch.sin()).square().mean().backward()
        optimizer.step()
    return [it.full_tensor() if isinstance(it, DTensor) else it for it in model.parameters()]


@pytest.mark.parametrize("parallelize", [ddp, ddp_with_unused_parameters, fsdp2])
def test_training_matches_one_process(rank: Rank, parallelize: Callable[[nn.Sequential], nn.Module]) -> None:
    rank.join_torch()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 65), nn.Tanh(), nn.Linear(65, 64), nn.Tanh(), nn.Linear(64, 16))
    batches = torch.randn(4, rank.size, 5, 16).to(rank.device)
    wanted = train(copy.deepcopy(model).to(rank.device), batches)
    torch.testing.assert_close(train(parallelize(model.to(rank.device)), batches[:, rank.number]), wanted)


def test_training_with_a_sparse_embedding_matches_one_process(rank: Rank) -> None:
    rank.join_torch()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 8, sparse=True), nn.Linear(8, 1), nn.Flatten(-2)).to(rank.device)
    batches = torch.randint(50, (4, rank.size, 5)).to(rank.device)
    wanted = train(copy.deepcopy(model), batches)
    torch.testing.assert_close(train(DistributedDataParallel(model), batches[:, rank.number]), wanted)
