"""IBM's Granite, a small mixture of experts from Hugging Face, with tensor and expert parallelism.

oxccl run -n 4 -- python mixture_of_experts.py

Each rank has a share of the attention heads and of the experts. Every reduction is made twice: for the whole batch, and
on the same inputs for the first prompt alone. The two must have the same bits. The matrix products between reductions
make no such promise, which is why the inputs are taken from the batch.
"""

import argparse
import sys
from collections import Counter

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import oxccl
from oxccl.experts import Experts

PROMPTS = ["The capital of France is", "Water is made of hydrogen and", "Two plus two equals"]

comparisons: Counter[bool] = Counter()


def compare(alone: Tensor, in_batch: Tensor) -> None:
    comparisons[torch.equal(alone.view(torch.int16), in_batch.view(torch.int16))] += 1


def own_share(weight: Tensor, comm: oxccl.Communicator, dimension: int = 0) -> nn.Parameter:
    return nn.Parameter(weight.chunk(comm.size, dimension)[comm.rank].contiguous(), requires_grad=False)


class RowParallel(nn.Module):
    """The attention's output projection, on this rank's heads."""

    def __init__(self, whole: nn.Linear, comm: oxccl.Communicator) -> None:
        super().__init__()
        self.comm, self.weight = comm, own_share(whole.weight, comm, 1)

    def forward(self, heads: Tensor) -> Tensor:
        sums = nn.functional.linear(heads, self.weight)
        self.comm.all_reduce(sums[0], alone := torch.empty_like(sums[0]))
        self.comm.all_reduce(sums)
        compare(alone, sums[0])
        return sums


class ExpertParallel(nn.Module):
    """Each rank routes a share of the tokens, and runs its own experts on the tokens of all."""

    def __init__(self, whole: nn.Module, experts: Experts) -> None:
        super().__init__()
        self.experts, self.router, self.activation = experts, whole.router, whole.experts.act_fn
        self.up = own_share(whole.experts.gate_up_proj, experts.comm)
        self.down = own_share(whole.experts.down_proj, experts.comm)

    def forward(self, states: Tensor) -> Tensor:
        experts, comm, tokens = self.experts, self.experts.comm, states.flatten(0, 1)
        own = tokens[comm.rank :: comm.size]
        # Releases of Transformers differ in the order of what the router itself returns.
        logits, ids = nn.functional.linear(own, self.router.weight).float().topk(experts.top_k)
        weights = logits.softmax(-1)
        got = experts.dispatch(own, ids)
        results = torch.empty_like(got.rows)
        for expert, count in enumerate(got.counts.tolist()):
            gate, up = nn.functional.linear(got.rows[expert, :count], self.up[expert]).chunk(2, -1)
            results[expert, :count] = nn.functional.linear(self.activation(gate) * up, self.down[expert])
        sums = experts.combine(results, got, weights)

        # Rows keep their order, so the first prompt's results only have to move up.
        first = len(range(comm.rank, states.shape[1], comm.size))
        places = got.sources % experts.max_tokens * comm.size + got.sources // experts.max_tokens
        for rows, is_first in zip(results, got.used() & (places < states.shape[1]), strict=True):
            rows[: is_first.sum()] = rows[is_first]
        compare(experts.combine(results, experts.dispatch(own[:first], ids[:first]), weights[:first]), sums[:first])

        shares = tokens.new_empty(comm.size, -(-len(tokens) // comm.size), experts.hidden)
        shares[comm.rank, : len(own)] = sums
        comm.all_gather(shares[comm.rank], shares)
        return shares.transpose(0, 1).flatten(0, 1)[: len(tokens)].view_as(states)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder")
    parser.add_argument("--new-tokens", type=int, default=4)
    options = parser.parse_args()

    with oxccl.Communicator.from_env() as comm:
        if comm.device != "cpu":
            torch.cuda.set_device(comm.device)
        tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
        config, batch = model.config, tokenizer(PROMPTS, padding=True, return_tensors="pt").to(comm.device)
        if config.num_key_value_heads % comm.size:
            sys.exit(f"{comm.size} ranks cannot share {config.num_key_value_heads} key heads equally")
        experts = Experts(
            comm,
            experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            hidden=config.hidden_size,
            max_tokens=-(-batch.input_ids.numel() // comm.size),
        )
        for layer in model.model.layers:
            attention = layer.self_attn
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
                projection.weight = own_share(projection.weight, comm)
            attention.o_proj = RowParallel(attention.o_proj, comm)
            layer.block_sparse_moe = ExpertParallel(layer.block_sparse_moe, experts)
        texts = model.to(comm.device).generate(**batch, max_new_tokens=options.new_tokens, do_sample=False)

        comm.all_reduce(totals := torch.tensor([comparisons[True], comparisons.total()]))
        same, made = totals.tolist()
        if comm.rank == 0:
            print(*map(repr, tokenizer.batch_decode(texts, skip_special_tokens=True)), sep="\n")
            print(f"{same} of {made} reductions gave the first prompt the same bits alone and in the batch")
    sys.exit(same != made)


if __name__ == "__main__":
    main()
