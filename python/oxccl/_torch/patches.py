"""Two private functions of PyTorch's that assume a backend in C++. Each is replaced only once a program needs it."""

import functools
from typing import Any

import torch.distributed.distributed_c10d as c10d


@functools.cache
def make_new_groups_without_splitting(ours: type) -> None:
    """`new_group` would hand a default group that can split to C++, which refuses it."""
    theirs = c10d._get_split_source
    c10d._get_split_source = lambda group: None if isinstance(group, ours) else theirs(group)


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
