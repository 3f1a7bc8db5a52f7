#!/usr/bin/env python3
"""Runs `oxccl exec -- vllm serve` on a small mixture of experts with random weights, and compares the answers with
those of Transformers on the CPU. oxccl's Python package must be installed."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig, Qwen3MoeForCausalLM

from launcher import DEFAULTS, EXIT_SECONDS, Run, argument_parser

WORDS, NEW_WORDS = 512, 12
PROMPTS = [[(7 * length + 13 * at) % WORDS for at in range(length)] for length in (1, 5, 23, 60)]
# For the mean error of a log-probability. Rounding to bf16 gives about a quarter of it.
TOLERANCE = 0.1

# Each server's options, which end with the flag that takes the number of ranks, and what vLLM must then log.
GRAPHS = "-cc.mode=0 -cc.cudagraph_mode=FULL_DECODE_ONLY"
EXPERTS = "--enable-expert-parallel --all2all-backend deepep_{} --data-parallel-size"
SERVERS = {
    "tensor_parallel_in_graphs": (f"{GRAPHS} --tensor-parallel-size", "Using ['PYNCCL'] all-reduce"),
    "low_latency_experts_in_graphs": (f"{GRAPHS} {EXPERTS.format('low_latency')}", "DeepEPLLPrepareAndFinalize"),
    "high_throughput_experts": (f"--enforce-eager {EXPERTS.format('high_throughput')}", "DeepEPHTPrepareAndFinalize"),
}
# These keep a server small and quick to start.
OPTIONS = """--host 127.0.0.1 --max-model-len 128 --max-num-batched-tokens 128 --max-num-seqs 4 --api-server-count 1
    --gpu-memory-utilization 0.02 --kv-cache-memory-bytes 64M --attention-backend TRITON_ATTN
    --distributed-executor-backend mp --kernel-config.enable_jit_warmup=false"""
SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "NCCL_DEBUG": "INFO",
    # A rank may compile kernels while its peers wait.
    "OXCCL_TIMEOUT": "60",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
# The `vllm` command, whose `--device-ids` would refuse ranks that share a GPU.
VLLM = """
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.cli.main import main
EngineArgs._resolve_device_ids = lambda _: {}
main()
"""


def make_model(folder: Path, ranks: int) -> Any:
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=WORDS,
        hidden_size=2048,
        num_hidden_layers=2,
        num_attention_heads=ranks,
        num_key_value_heads=ranks,
        head_dim=64,
        num_experts=4 * ranks,
        num_experts_per_tok=3,
        moe_intermediate_size=64 * ranks,
        initializer_range=0.04,
    )
    model = Qwen3MoeForCausalLM(config).bfloat16()
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(word): word for word in range(WORDS)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model.float().eval()


def complete(run: Run, server: "subprocess.Popen[bytes]", port: int, prompt: list[int]) -> Any:
    request = {"prompt": prompt, "max_tokens": NEW_WORDS, "temperature": 0, "logprobs": 0, "return_token_ids": True}
    while server.poll() is None and (seconds := run.deadline - time.monotonic()) > 0:
        with suppress(ConnectionRefusedError):
            connection = HTTPConnection("127.0.0.1", port, timeout=seconds)
            connection.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
            answer = json.load(connection.getresponse())
            if "choices" not in answer:
                raise OSError(f"the server answered {answer}")
            return answer["choices"][0]
        time.sleep(0.2)
    raise OSError("no answer in time" if server.poll() is None else "the server ended")


def mean_error(model: Any, prompt: list[int], choice: Any) -> float:
    words, given = torch.tensor(prompt + choice["token_ids"]), torch.tensor(choice["logprobs"]["token_logprobs"])
    with torch.no_grad():
        wanted = model(words[None]).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    return float((wanted[range(NEW_WORDS), words[len(prompt) :]] - given).abs().mean())


def check_server(run: Run, name: str, model: Any, folder: Path) -> None:
    (options, logged), ranks, log = SERVERS[name], run.options.ranks, folder / f"{name}.log"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    vllm = [sys.executable, "-c", VLLM.format([rank % run.gpus for rank in range(ranks)])]
    command = ["oxccl", "exec", "--library", run.options.library, "--", *vllm, "serve", folder / "model"]
    command += f"{OPTIONS} --port {port} {options} {ranks}".split()
    with log.open("wb") as output:
        environment = DEFAULTS | SETTINGS | dict(os.environ)
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    problems, note = [], ""
    try:
        with ThreadPoolExecutor(len(PROMPTS)) as clients:
            errors = clients.map(lambda prompt: mean_error(model, prompt, complete(run, server, port, prompt)), PROMPTS)
            error = sum(errors) / len(PROMPTS)
        note = f"log-probabilities are off by {error:.3f} on average"
        problems += [] if error <= TOLERANCE else [note]
    except OSError as failure:
        problems.append(str(failure))
    finally:
        text = log.read_text(errors="replace")
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(EXIT_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
    patterns = [re.escape(logged), rf"oxccl \S+: rank {ranks - 1} of {ranks} joined"]
    problems += [f"the log lacks {pattern}" for pattern in patterns if not re.search(pattern, text)]
    run.report(name, problems and problems + [f"log| {line[:300]}" for line in text.splitlines()[-60:]], note=note)


def main() -> int:
    run = Run(argument_parser(__doc__, on_cpu=None, pretends_hosts=False).parse_args())
    names = list(filter(run.options.only.search, SERVERS))
    if not names:
        run.report("selection", ["--only matches no check"])
    with tempfile.TemporaryDirectory(prefix="oxccl-clients-") as folder, ThreadPoolExecutor(len(SERVERS)) as pool:
        model = make_model(Path(folder) / "model", run.options.ranks)
        list(pool.map(lambda name: check_server(run, name, model, Path(folder)), names))
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
