"""The entry points that vLLM and SGLang load. They do nothing unless oxccl is the process's NCCL.

Both engines try kernels of their own ahead of NCCL. The plugins turn off those that are on by default, which leaves
allreduce to oxccl, and make `import deep_ep` give `oxccl.deep_ep`.
"""

import ctypes
import inspect
import os
from collections.abc import Callable
from typing import Any


def _is_preloaded() -> bool:
    """A library that was loaded in any other way would be missing in the engine's workers."""
    return bool(os.environ.get("LD_PRELOAD")) and hasattr(ctypes.CDLL(None), "oxcclGetVersion")


def _stand_in_for_deep_ep() -> None:
    from ..deep_ep import stand_in

    stand_in()


def built_in_vllm_platform() -> str | None:
    """The name of the class that vLLM would use for this machine's GPUs."""
    from vllm.platforms import builtin_platform_plugins

    name: str | None = builtin_platform_plugins["cuda"]() or builtin_platform_plugins["rocm"]()
    return name


def vllm_platform() -> str | None:
    if not _is_preloaded() or built_in_vllm_platform() is None:
        return None
    for variable in ("VLLM_ALLREDUCE_USE_FLASHINFER", "VLLM_ALLREDUCE_USE_SYMM_MEM"):
        os.environ.setdefault(variable, "0")
    _stand_in_for_deep_ep()
    return f"{__name__}.vllm.OxcclPlatform"


def _without_own_all_reduce(initialize: Callable[..., None], *positional: Any, **named: Any) -> None:
    call = inspect.signature(initialize).bind(*positional, **named)
    call.arguments.update(use_custom_allreduce=False, use_quick_allreduce=False)
    initialize(*call.args, **call.kwargs)


def sglang_hooks() -> None:
    if not _is_preloaded():
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    _stand_in_for_deep_ep()
    groups = "sglang.srt.distributed.parallel_state.GroupCoordinator.__init__"
    HookRegistry.register(groups, _without_own_all_reduce, HookType.AROUND)
    fusion = "sglang.srt.arg_groups.overrides._flashinfer_allreduce_fusion_auto_enable"
    HookRegistry.register(fusion, lambda _options: {}, HookType.REPLACE)
