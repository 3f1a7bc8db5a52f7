#!/usr/bin/env python3
"""Checks oxccl's plugin for a serving engine, in the engine's own classes. oxccl's Python package must be installed."""

import sys

from launcher import Run, argument_parser, run_checks

if __name__ == "__main__":
    parser = argument_parser(__doc__, on_cpu="the engine is told of a GPU that is not there, and gets CPU tensors")
    parser.add_argument("engine", choices=["sglang", "vllm"])
    run = Run(parser.parse_args())
    run_checks(run, [f"{run.options.engine}_plugin_checks"], start_seconds=run.options.time_limit)
    sys.exit(run.finish())
