"""vLLM finds the plugin, takes its defaults, and runs its own DeepEP code on oxccl."""

import sys
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import mixture
from rank import check, expect, expect_oxccl_in_log, place
from torch_world import DEVICE, RANK, SIZE, expect_equal, mine, needs_nccl, stacked

if not place.on_gpu:
    # vLLM's import would look for a GPU, so the search is answered first. Its CUDA kernels are never called.
    sys.modules["vllm._C_stable_libtorch"] = ModuleType("kernels")
    mock.patch("torch.cuda.get_device_capability", lambda *_: (8, 0)).start()
    for question in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        setattr(torch.ops._C, question, lambda _: False)
    import vllm.platforms

    vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    vllm.platforms._current_platform = None

from vllm import envs
from vllm.config import CompilationConfig, ParallelConfig
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators import all2all
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_ht import DeepEPHTPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_ll import DeepEPLLPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.platforms import current_platform
from vllm.utils.import_utils import has_deep_ep, resolve_obj_by_qualname

dist.init_process_group("gloo", store=dist.FileStore(str(place.folder / "store"), SIZE), rank=RANK, world_size=SIZE)
modular_kernel.PIN_MEMORY = place.on_gpu


def manager_of(kind: Any) -> Any:
    """Outside a worker, the groups and the configuration that it asks for must be given."""
    group, config = (
        SimpleNamespace(rank_in_group=RANK, world_size=SIZE),
        SimpleNamespace(parallel_config=ParallelConfig()),
    )
    with (
        mock.patch.multiple(parallel_state, _DP=group, _TP=group),
        mock.patch.object(all2all, "get_current_vllm_config", lambda: config),
    ):
        return kind(dist.group.WORLD)


@check
def the_plugin_is_found() -> None:
    expect(type(current_platform).__name__ == "OxcclPlatform", f"the platform is {type(current_platform)}")
    expect(current_platform.is_cuda(), "the platform is no longer CUDA's")
    expect(has_deep_ep() and sys.modules["deep_ep"].__name__ == "oxccl.deep_ep", "deep_ep is not oxccl's")


@check
def defaults_leave_all_reduce_to_oxccl() -> None:
    expect(not (envs.VLLM_ALLREDUCE_USE_FLASHINFER or envs.VLLM_ALLREDUCE_USE_SYMM_MEM), "other kernels are on")
    expect(ParallelConfig().disable_custom_all_reduce, "vLLM's own kernel is on")
    for asked, wanted in [({}, False), ({"fuse_allreduce_rms": True}, True)]:
        config = SimpleNamespace(
            compilation_config=CompilationConfig(pass_config=asked), parallel_config=ParallelConfig()
        )
        current_platform.apply_config_platform_defaults(config)
        expect(config.compilation_config.pass_config.fuse_allreduce_rms is wanted, f"{asked} does not give {wanted}")


def low_latency_layer(step: Any, quantization: Any) -> torch.Tensor:
    routing, output = (mixture.WEIGHTS, mixture.IDS), torch.zeros_like(mixture.TOKENS)
    rows, scales, *_ = step.prepare(mixture.TOKENS, *routing, mixture.EXPERTS, None, False, quantization)
    expect((scales is not None) == step.use_fp8_dispatch, f"the rows are {rows.dtype}")
    step.finalize(output, mixture.run_by_expert(rows, scales), *routing, False, TopKWeightAndReduceDelegate())
    return output


@check
def low_latency_experts() -> None:
    manager = manager_of(all2all.DeepEPLLAll2AllManager)
    sizes = {
        "max_num_tokens_per_dp_rank": mixture.MAX_TOKENS,
        "token_hidden_size": mixture.HIDDEN,
        "num_ep_ranks": SIZE,
        "num_global_experts": mixture.EXPERTS,
        "num_local_experts": mixture.LOCAL_EXPERTS,
    }
    fp8 = FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[128, 128])
    for quantization in (FusedMoEQuantConfig.make(), fp8):
        step = DeepEPLLPrepareAndFinalize(manager.get_handle(sizes), mixture.MAX_TOKENS, SIZE, quantization is fp8)
        mixture.check_eagerly_and_in_a_graph(partial(low_latency_layer, step, quantization))
    expect_oxccl_in_log()
    manager.destroy()


@check
def high_throughput_experts() -> None:
    manager, output = manager_of(all2all.DeepEPHTAll2AllManager), torch.zeros_like(mixture.TOKENS)
    first = RANK * mixture.LOCAL_EXPERTS
    step = DeepEPHTPrepareAndFinalize(manager.get_handle({}), SIZE, SIZE, first)
    rows, _, counts, ids, weights = step.prepare(
        mixture.TOKENS, mixture.WEIGHTS, mixture.IDS, mixture.EXPERTS, None, False, FusedMoEQuantConfig.make()
    )
    expect_equal(counts.expert_num_tokens, torch.stack([(ids == first + local).sum() for local in range(2)]))
    step.finalize(
        output, mixture.run_by_row(rows, ids - first, weights), weights, ids, False, TopKWeightAndReduceNoOP()
    )
    mixture.expect_sums(output)
    manager.destroy()


@check
def the_communicator_reduces_eagerly_and_in_a_graph() -> None:
    needs_nccl()
    parallel_state.set_custom_all_reduce(not ParallelConfig().disable_custom_all_reduce)
    kind = resolve_obj_by_qualname(current_platform.get_device_communicator_cls())
    comm, own, graph = kind(dist.group.WORLD, DEVICE, unique_name="tp:0"), mine(4096), torch.cuda.CUDAGraph()
    expect(not (comm.ca_comm or comm.symm_mem_comm or comm.fi_ar_comm), "a kernel comes before oxccl")
    expect_equal(comm.all_reduce(own), stacked(4096).sum(0))
    with torch.cuda.graph(graph):
        total = comm.all_reduce(own)
    graph.replay()
    expect_equal(total, stacked(4096).sum(0))
    comm.destroy()
