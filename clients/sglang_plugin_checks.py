"""SGLang finds the plugin, applies its hooks, and runs its own DeepEP code on oxccl."""

import os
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
from torch_world import DEVICE, RANK, SIZE, data, expect_equal, join

# As in a server, this comes before the imports that look for deep_ep.
load_plugins()

from sglang.srt.arg_groups import model_hook  # noqa: E402
from sglang.srt.distributed import parallel_state  # noqa: E402
from sglang.srt.layers.linear import RowParallelLinear  # noqa: E402
from sglang.srt.layers.moe.token_dispatcher import deepep  # noqa: E402
from sglang.srt.layers.moe.utils import DeepEPMode  # noqa: E402
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

# That queue would look for this host's address.
os.environ["SGLANG_USE_MESSAGE_QUEUE_BROADCASTER"] = "0"
publish(ServerArgs(model_path="dummy", tp_size=SIZE), role="test", ranks=SpawnRanks(world_rank=RANK))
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
def a_tensor_parallel_layer_leaves_all_reduce_to_oxccl() -> None:
    parallel_state.init_distributed_environment(SIZE, RANK, local_rank=DEVICE.index or 0, backend=dist.get_backend())
    parallel_state.initialize_model_parallel()
    group, width = get_parallel().tp_group, 64 * SIZE
    expect(not (group.use_custom_allreduce or group.use_quick_allreduce or group.ca_comm), "SGLang's kernels are on")
    if not place.on_gpu:
        return
    weight, tokens = (data(0, rows * width).view(rows, width).to(DEVICE) for rows in (256, 5))
    layer = RowParallelLinear(width, 256, bias=False, input_is_parallel=False, params_dtype=torch.float32).to(DEVICE)
    layer.weight.weight_loader(layer.weight, weight)
    expect_equal(layer(tokens)[0], tokens @ weight.T)
    graph = torch.cuda.CUDAGraph()
    with group.graph_capture() as context, torch.cuda.graph(graph, stream=context.stream):
        output = layer(tokens)[0]
    tokens.neg_()
    graph.replay()
    expect_equal(output, tokens @ weight.T)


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
