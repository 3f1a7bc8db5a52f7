"""The `oxccl` backend of torch.distributed. Every `import torch` imports this file, so it loads nothing else."""

from typing import Any


def register() -> None:
    """The entry point that PyTorch calls."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("oxccl", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, _backend_options: object) -> Any:
    from .group import ProcessGroup

    global_ranks = options.global_ranks_in_group or range(options.group_size)
    return ProcessGroup(options.store, options.group_rank, global_ranks, options.timeout, options.group_id)
