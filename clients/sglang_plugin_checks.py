"""SGLang finds the plugin, applies its hooks, and runs its own DeepEP code on oxccl."""

import sys
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from sglang.srt.plugins import load_plugins

import mixture
from rank import check, expect, expect_oxccl_in_log, place
from torch_world import DEVICE, RANK, SIZE, expect_equal, join, mine, stacked

# As in a server, this comes before the imports that look for deep_ep.
load_plugins()

from sglang.srt.arg_groups import model_hook  # noqa: E402
from sglang.srt.distributed.parallel_state import GroupCoordinator  # noqa: E402
from sglang.srt.layers.moe.token_dispatcher import deepep  # noqa: E402
from sglang.srt.layers.moe.utils import DeepEPMode  # noqa: E402
from sglang.srt.runtime_context import get_context  # noqa: E402

get_context().override_server_args().install()
join()
if not place.on_gpu:
    mock.patch("torch.cuda.get_device_properties", lambda **_: SimpleNamespace(multi_processor_count=32)).start()
    mock.patch.object(deepep.DeepEPBuffer, "mnnvl_fabric_supported", lambda: False).start()


def dispatcher_of(mode: Any, **options: bool) -> Any:
    sizes = {"num_experts": mixture.EXPERTS, "num_local_experts": mixture.LOCAL_EXPERTS, "hidden_size": mixture.HIDDEN}
    return deepep.DeepEPDispatcher(
        dist.group.WORLD, mixture.TOP_K, params_dtype=torch.bfloat16, deepep_mode=mode, **sizes, **options
    )


def routing() -> Any:
    return SimpleNamespace(topk_ids=mixture.IDS.int(), topk_weights=mixture.WEIGHTS)


@check
def the_plugin_is_found() -> None:
    expect(sys.modules["deep_ep"].__name__ == "oxccl.deep_ep", "deep_ep is not oxccl's")
    expect(deepep.use_deepep, f"SGLang has no DeepEP: {deepep._deepep_import_error}")
    # The original would ask this argument for the model.
    expect(model_hook._flashinfer_allreduce_fusion_auto_enable(None) == {}, "FlashInfer's fusion turns itself on")


@check
def a_group_leaves_all_reduce_to_oxccl() -> None:
    backend = dist.get_backend()
    group = GroupCoordinator(
        [list(range(SIZE))], DEVICE.index or 0, backend, place.on_gpu, False, True, False, False, False
    )
    expect(not (group.use_custom_allreduce or group.use_quick_allreduce or group.ca_comm), "SGLang's kernels are on")
    if place.on_gpu:
        expect_equal(group.all_reduce(mine(4096)), stacked(4096).sum(0))
        own, graph = mine(4096), torch.cuda.CUDAGraph()
        with group.graph_capture() as context, torch.cuda.graph(graph, stream=context.stream):
            total = group.all_reduce(own)
        graph.replay()
        expect_equal(total, stacked(4096).sum(0))


def low_latency_layer(dispatcher: Any) -> torch.Tensor:
    got = dispatcher.dispatch(mixture.TOKENS, routing())
    expect(got.hidden_states_scale is not None, "the rows are not FP8")
    results = mixture.run_by_expert(got.hidden_states, got.hidden_states_scale)
    return dispatcher.combine((results, got.topk_ids, got.topk_weights))


@check
def low_latency_experts() -> None:
    for has_hook in (False, True):
        dispatcher = dispatcher_of(DeepEPMode.LOW_LATENCY, return_recv_hook=has_hook)
        mixture.check_eagerly_and_in_a_graph(partial(low_latency_layer, dispatcher))
    expect_oxccl_in_log()


@check
def normal_experts() -> None:
    dispatcher = dispatcher_of(DeepEPMode.NORMAL, async_finish=True)
    dispatcher.set_quant_config({"dispatcher_output_dtype": "bf16"})
    # SGLang refuses this mode without DeepGEMM, which nothing here calls.
    with mock.patch.object(deepep.deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True):
        got = dispatcher.dispatch(mixture.TOKENS, routing())
        results = mixture.run_by_row(got.hidden_states, got.topk_ids, got.topk_weights)
        mixture.expect_sums(dispatcher.combine((results, got.topk_ids, got.topk_weights)))
    expect(all(count % 128 == 0 for count in got.num_recv_tokens_per_expert), f"rank {RANK}'s counts are not aligned")
