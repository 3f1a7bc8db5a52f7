"""The callbacks that Python code gives to futures. One may make a call, which must have the same place on all ranks."""

import functools
from collections.abc import Callable
from typing import Any

import torch

# DDP's stock hooks, whose callbacks make no call.
_STOCK_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"

# For each future of a call on the CPU, until its callbacks have run: what holds its group's later calls behind them.
holds: dict[object, Callable[[], None]] = {}


@functools.cache
def watch() -> None:
    """A future tells nobody of its callbacks, and neither do those that are made from it."""
    future: Any = torch._C.Future
    future.then, future.add_done_callback = map(_holding, (future.then, future.add_done_callback))


def _holding(attach: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(attach)
    def attach_and_hold(future: Any, callback: Any) -> Any:
        # A callback that runs at once makes its calls ahead of the hold, as it would on the group's thread.
        result = attach(future, callback)
        if holds and getattr(callback, "__module__", None) not in (_STOCK_HOOKS, f"{__package__}.work"):
            for hold in set(holds.copy().values()):
                hold()
        return result

    return attach_and_hold
