"""vLLM's platform for this machine's GPUs, with defaults that leave communication to oxccl."""

from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname

from . import built_in_vllm_platform

_BuiltIn: Any = resolve_obj_by_qualname(built_in_vllm_platform())


class OxcclPlatform(_BuiltIn):
    @classmethod
    def use_custom_allreduce(cls) -> bool:
        return False

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        # That package imports the platform.
        from vllm.config.utils import is_runtime_default

        super().apply_config_platform_defaults(vllm_config)
        passes, parallel = vllm_config.compilation_config.pass_config, vllm_config.parallel_config
        # That pass would move the allreduce into FlashInfer's kernel.
        if is_runtime_default(passes.fuse_allreduce_rms):
            passes.fuse_allreduce_rms = False
        if getattr(parallel, "_all2all_backend_auto_one_sided", False):
            parallel.all2all_backend, parallel._all2all_backend_auto_one_sided = "allgather_reducescatter", False
