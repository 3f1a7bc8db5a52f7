"""What warnings and `oxccl status` say of a PyTorch job that hangs."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import TIMEOUT

import oxccl
from oxccl._torch.link import Link, Rendezvous

COMMAND = os.environ.get("OXCCL_TEST_COMMAND", str(oxccl.home() / "bin" / "oxccl"))

# Global rank 3 stops. Rank 2 waits for it in a collective, rank 1 in its first recv, and rank 0 for rank 2.
PROGRAM = """\
import os, signal, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

def train(rank, folder):
    dist.init_process_group("oxccl", store=dist.FileStore(f"{folder}/store", 4), rank=rank, world_size=4)
    mesh, x = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), torch.ones(4)
    dist.all_reduce(x, group=mesh.get_group("tp"))
    if rank == 3:
        signal.raise_signal(signal.SIGSTOP)
    dist.all_reduce(x, group=mesh.get_group("tp"), async_op=True).wait()
    if rank == 1:
        dist.recv(x, 3, group=mesh.get_group("dp"))
    dist.all_gather([x.clone(), x.clone()], x, group=mesh.get_group("dp"))

train(2 * (os.fork() == 0) + (os.fork() == 0), os.path.dirname(__file__))
"""


def status(job: object) -> str:
    return subprocess.run([COMMAND, "status", "--job", str(job)], capture_output=True, text=True, check=False).stdout


def await_text(read: Callable[[], str], phrases: list[str]) -> str:
    deadline = time.monotonic() + TIMEOUT
    while not all(map((text := read()).__contains__, phrases)):
        assert time.monotonic() < deadline, text
        time.sleep(0.2)
    return text


def test_a_hang_in_a_mesh_is_told_in_the_programs_own_terms(tmp_path: Path) -> None:
    program, log = tmp_path / "train.py", tmp_path / "log"
    program.write_text(PROGRAM)
    log.touch()
    settings = {"OXCCL_CALL_SITES": "1", "OXCCL_WARN_AFTER": "3", "NCCL_DEBUG_FILE": str(log)}
    with subprocess.Popen([sys.executable, program], env=os.environ | settings, start_new_session=True) as job:
        try:
            cause = 'has not reached all_reduce on "mesh_tp"; it is stopped, last at train.py:7'
            text = await_text(
                lambda: status(job.pid),
                [
                    cause,
                    'has not reached its side of recv on "mesh_dp 1->0"; it is stopped',
                    "in recv at train.py:12, for global rank 3 (group rank 1)",
                    "at train.py:13, for global rank 2 (group rank 1)",
                ],
            )
            assert "is not waiting" not in text
            first_recv = (
                'in recv at train.py:12, to set up communicator "mesh_dp 1->0" with global rank 3 (group rank 1'
            )
            await_text(log.read_text, [first_recv, cause, 'at train.py:10, on communicator "mesh_tp"'])
        finally:
            os.killpg(job.pid, signal.SIGKILL)


def test_a_channel_that_waits_in_the_store_shows_for_whom() -> None:
    """Those of GPUs meet there."""
    id, name = oxccl.unique_id(), f"pp {os.getpid()}"
    with ThreadPoolExecutor(2) as pool:
        comms = list(pool.map(lambda rank: oxccl.Communicator(id, rank, 2, device="cpu", name=name), range(2)))
        rendezvous = Rendezvous(
            dist.HashStore(), "1->0", (1, 0), 1, TIMEOUT, show_wait=partial(comms[0].show_wait, "recv")
        )
        link = Link(rendezvous, torch.device("cpu"))
        joining = pool.submit(link.connect)
        try:
            await_text(lambda: status(name), [f'has not reached its side of recv on "{name}"', "in recv, for rank 1"])
        finally:
            link.leave(gently=False)
        assert isinstance(joining.exception(), oxccl.AbortedError)
        assert "in recv" not in status(name)
