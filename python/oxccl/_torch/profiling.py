"""A call as an event of `torch.profiler`."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from .work import CpuWork


class Event:
    """On a GPU it covers the launch, to which the profiler ties the kernel."""

    def __init__(self, name: str, tensors: Sequence[torch.Tensor]) -> None:
        self._record = torch.autograd._record_function_with_args_enter(f"oxccl:{name}", *tensors)

    def follow(self, work: dist.Work) -> None:
        """Ends with `work`."""
        if not isinstance(work, CpuWork):
            return self.end(None)
        # A future's callback runs in the profiler's state of this thread, whichever thread completes it.
        ended: torch.futures.Future[None] = torch.futures.Future()
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(self._record, ended)
        return work.before_end(lambda _: ended.set_result(None))

    def end(self, _error: BaseException | None) -> None:
        torch.autograd._record_function_with_args_exit(self._record)
