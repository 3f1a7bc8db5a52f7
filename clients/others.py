#!/usr/bin/env python3
"""Checks one more client of NCCL on oxccl. Rank r runs on GPU r modulo the number of GPUs."""

import subprocess
import sys
import tempfile
from pathlib import Path

from launcher import Run, argument_parser, run_checks

CLIENTS = ["jax", "nccl4py", "nccl_ep", "symmetric_memory", "vllm"]


def build_pretended_hostname(folder: Path) -> Path:
    source, library = Path(__file__).with_name("pretended_hostname.c"), folder / "pretended_hostname.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


if __name__ == "__main__":
    parser = argument_parser(__doc__, on_cpu=None)
    parser.add_argument("client", choices=CLIENTS)
    run = Run(parser.parse_args())
    with tempfile.TemporaryDirectory(prefix="oxccl-clients-") as folder:
        settings = {}
        if run.options.client == "nccl_ep" and run.options.hosts > 1:
            settings["LD_PRELOAD"] = f"{run.options.library}:{build_pretended_hostname(Path(folder))}"
        run_checks(run, [f"{run.options.client}_checks"], settings=settings)
    sys.exit(run.finish())
