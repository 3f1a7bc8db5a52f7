"""Functions of PyTorch's that assume one of its own backends. Each is replaced only once a program may need it."""

import functools
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d


@functools.cache
def make_new_groups_without_splitting(ours: type) -> None:
    """`new_group` would hand a default group that can split to C++, which refuses it."""
    theirs = c10d._get_split_source
    c10d._get_split_source = lambda group: None if isinstance(group, ours) else theirs(group)


def allow_monitored_barrier(ours: type) -> None:
    """PyTorch 2.11 refuses it for any backend that is not named Gloo."""
    theirs = c10d.monitored_barrier
    if "GLOO" not in theirs.__code__.co_names:
        return

    @functools.wraps(theirs)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        chosen: Any = dist.group.WORLD if group is None else group
        call = cast(Any, chosen).monitored_barrier if isinstance(chosen, ours) else functools.partial(theirs, group)
        return call(timedelta(seconds=timeout) if isinstance(timeout, float) else timeout, wait_all_ranks)

    dist.monitored_barrier = c10d.monitored_barrier = monitored_barrier


@functools.cache
def keep_shrunk_groups_whole(ours: type) -> None:
    """`shrink_group` would wrap the new group in one of C++, which serves one device and hides the state of calls."""
    theirs = c10d._create_shrunk_process_group

    def create(backend: Any, ranks: Any, metadata: Any, is_default_group: bool = False) -> Any:
        if not isinstance(backend, ours):
            return theirs(backend, ranks, metadata, is_default_group)
        group: Any = backend
        group.setGroupName(metadata["new_group_name"])
        group.setGroupDesc("default:shrunken" if is_default_group else f"{metadata['original_group_name']}:shrunk")
        return group

    c10d._create_shrunk_process_group = create
