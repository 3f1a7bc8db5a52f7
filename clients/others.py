#!/usr/bin/env python3
"""Checks one more client of NCCL on oxccl. Rank r runs on GPU r modulo the number of GPUs."""

import sys

from launcher import Run, argument_parser, run_checks

CLIENTS = ["jax", "nccl4py", "nccl_ep", "symmetric_memory", "vllm"]

if __name__ == "__main__":
    parser = argument_parser(__doc__, on_cpu=None)
    parser.add_argument("client", choices=CLIENTS)
    run = Run(parser.parse_args())
    run_checks(run, [f"{run.options.client}_checks"])
    sys.exit(run.finish())
