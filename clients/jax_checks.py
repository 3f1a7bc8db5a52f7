"""JAX's collectives, with a process for each device."""

import os
import socket
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from launcher import count_gpus
from rank import check, expect, expect_oxccl_in_log, from_first_rank, place

RANK, SIZE = place.rank, place.size
ROWS = np.random.default_rng(0).integers(1, 9, (SIZE, SIZE, 1024)).astype(np.float32)
BY_RANK = PartitionSpec("ranks")


def free_address() -> bytes:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}".encode()


@cache
def mesh() -> Any:
    # Ranks may share a GPU.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    address = from_first_rank("coordinator", free_address).decode()
    jax.distributed.initialize(address, SIZE, RANK, [RANK % count_gpus()], coordinator_bind_address=address)
    return Mesh(np.array(jax.devices()), ("ranks",))


def expect_result(collective: Callable[[Any], Any], wanted: Any) -> None:
    rows = jax.make_array_from_callback(ROWS.shape, NamedSharding(mesh(), BY_RANK), lambda index: ROWS[index])
    on_rank = jax.shard_map(lambda own: collective(own[0])[None], mesh=mesh(), in_specs=BY_RANK, out_specs=BY_RANK)
    got = np.asarray(jax.jit(on_rank)(rows).addressable_data(0))[0]
    expect(np.array_equal(got, wanted), f"got {got.ravel()[:4]}, not {wanted.ravel()[:4]}")


@check
def reductions() -> None:
    expect_result(lambda own: lax.psum(own, "ranks"), ROWS.sum(0))
    expect_oxccl_in_log()
    expect_result(lambda own: lax.pmax(own, "ranks"), ROWS.max(0))
    expect_result(lambda own: lax.psum_scatter(own, "ranks"), ROWS.sum(0)[RANK])


@check
def exchanges() -> None:
    expect_result(lambda own: lax.all_gather(own, "ranks"), ROWS)
    expect_result(lambda own: lax.all_to_all(own, "ranks", 0, 0), ROWS[:, RANK])
    ring = [(rank, (rank + 1) % SIZE) for rank in range(SIZE)]
    expect_result(lambda own: lax.ppermute(own, "ranks", ring), ROWS[RANK - 1])
