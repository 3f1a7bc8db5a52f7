"""A rank's communicator in nccl4py."""

from functools import cache
from typing import Any

import nccl.core as nccl

from rank import from_first_rank
from torch_world import RANK, SIZE


@cache
def world() -> Any:
    unique_id = from_first_rank("id", lambda: nccl.get_unique_id().as_bytes)
    return nccl.Communicator.init(SIZE, RANK, nccl.UniqueId.from_bytes(unique_id))
