"""Starts ranks with a library preloaded, takes them through steps together, and reports a line for each."""

import argparse
import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from rank import Answer, Place

NO_GPU = 77
START_SECONDS = 60
STEP_SECONDS = 30
EXIT_SECONDS = 10
MOST_RESTARTS = 3

# The caller's environment overrides these.
DEFAULTS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    # A stuck kernel then ends by itself, with a message. Killing its process could upset an MPS server.
    "OXCCL_TIMEOUT": "12",
    "PYTHONUNBUFFERED": "1",
}


def library_path(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text).absolute()


def argument_parser(
    description: str | None, on_cpu: str | None, pretends_hosts: bool = True
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--library", type=library_path, required=True, help="oxccl's libnccl.so.2")
    parser.add_argument("--ranks", type=int, default=2, choices=range(2, 9), metavar="2..8")
    if pretends_hosts:
        parser.add_argument("--hosts", type=int, default=1, choices=range(1, 9), metavar="1..8", help="pretended ones")
    parser.set_defaults(device="cuda")
    if on_cpu:
        parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help=f"cpu: {on_cpu}")
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="run the checks that match")
    parser.add_argument("--time-limit", type=float, default=180, metavar="SECONDS", help="for the whole run")
    return parser


def count_gpus() -> int:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return count.value if driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 else 0


class Run:
    """A script's options, its deadline and its verdicts."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.on_gpu: bool = options.device == "cuda"
        self.gpus = count_gpus() if self.on_gpu else 0
        if self.on_gpu and self.gpus == 0:
            print("skipped: there is no NVIDIA GPU")
            sys.exit(NO_GPU)
        self._last_line = time.monotonic()
        self.deadline: float = self._last_line + options.time_limit
        self._verdicts: list[str] = []

    def report(self, name: str, problems: Sequence[str] = (), skipped: str = "", note: str = "") -> bool:
        verdict = "FAIL" if problems else "skip" if skipped else "ok"
        self._verdicts.append(verdict)
        now = time.monotonic()
        print(f"{verdict:4} {now - self._last_line:4.1f} s  {name}  {skipped or note}".rstrip(), flush=True)
        self._last_line = now
        for problem in problems:
            print(textwrap.indent(problem.rstrip(), "    "), flush=True)
        return not problems

    def finish(self) -> int:
        passed, failed, skipped = map(self._verdicts.count, ("ok", "FAIL", "skip"))
        print(f"{self.options.ranks} ranks: {passed} passed, {failed} failed, {skipped} skipped")
        return 1 if failed else 0


class Job:
    """A process for each rank. They start at once, and `collect` gives their first answers."""

    def __init__(
        self, run: Run, modules: Sequence[str], library: Path | None = None, settings: Mapping[str, str] = {}
    ) -> None:
        self._run = run
        self._folder = tempfile.TemporaryDirectory(prefix="oxccl-clients-")
        size = run.options.ranks
        self.places = [Place(rank, size, run.on_gpu, Path(self._folder.name)) for rank in range(size)]
        self.processes: list[subprocess.Popen[bytes]] = []
        self._lines: list[Connection] = []
        self._logged_before_step = [0] * size
        environment = DEFAULTS | dict(os.environ)
        environment.pop("NCCL_DEBUG_FILE", None)
        environment |= {
            "LD_PRELOAD": str(library or run.options.library),
            "NCCL_DEBUG": "INFO",
            "OXCCL_DEVICE": run.options.device,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])),
            **settings,
        }
        for place in self.places:
            ours, theirs = Pipe()
            command = [sys.executable, "-c", "import rank; rank.serve()", str(theirs.fileno())]
            if run.options.hosts > 1:
                environment["NCCL_HOSTID"] = f"host{place.rank * run.options.hosts // size}"
            with theirs, place.log.open("ab") as log:
                self.processes.append(
                    subprocess.Popen(command, env=environment, stdout=log, stderr=log, pass_fds=[theirs.fileno()])
                )
            ours.send((place, modules))
            self._lines.append(ours)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
        self.wait_for_exit(EXIT_SECONDS)
        self._folder.cleanup()

    def ask(self, step: str, *arguments: Any, is_caught: bool = True) -> None:
        """Starts a step on all ranks. An exception that is not caught ends a rank as it would end any program."""
        self._logged_before_step = [place.log.stat().st_size for place in self.places]
        for line in self._lines:
            # `collect` reports a rank that has died.
            with suppress(OSError):
                line.send((step, arguments, is_caught))

    def collect(self, seconds: float) -> list[Answer]:
        deadline = min(time.monotonic() + seconds, self._run.deadline)
        return [self._answer(rank, deadline) for rank in range(len(self.places))]

    def call(self, step: str, *arguments: Any, seconds: float = STEP_SECONDS) -> list[Answer]:
        self.ask(step, *arguments)
        return self.collect(seconds)

    def _answer(self, rank: int, deadline: float) -> Answer:
        try:
            if self._lines[rank].poll(max(0, deadline - time.monotonic())):
                answer: Answer = self._lines[rank].recv()
                return answer
        except (EOFError, OSError):
            return Answer(problems=["its process ended"], is_broken=True)
        self.dump_stack(rank)
        return Answer(problems=["no answer in time"], is_broken=True)

    def dump_stack(self, rank: int) -> None:
        """Has a rank write its Python stack to its log."""
        self.processes[rank].send_signal(signal.SIGUSR1)
        time.sleep(0.1)

    def log_of_step(self, rank: int) -> str:
        return self.places[rank].log.read_bytes()[self._logged_before_step[rank] :].decode(errors="replace")

    def describe(self, rank: int, problems: Sequence[str]) -> str:
        lines = [line[:400] for line in self.log_of_step(rank).splitlines() if not re.match(r"frame #|\s*$", line)]
        shown = lines if len(lines) <= 20 else [*lines[:8], "...", *lines[-12:]]
        return "\n".join([f"rank {rank}:", *map(str.rstrip, problems), *(f"log| {line}" for line in shown)])

    def problems(self, answers: Sequence[Answer]) -> list[str]:
        """The ranks that failed: the first in full, and the others by their last line."""
        failed = [(rank, answer.problems) for rank, answer in enumerate(answers) if answer.problems]
        first = [self.describe(rank, problems) for rank, problems in failed[:1]]
        return first + [f"rank {rank}: {problems[-1].strip().splitlines()[-1]}" for rank, problems in failed[1:]]

    def wait_for_exit(self, seconds: float) -> list[int | None]:
        """Hangs up, and gives each rank's exit status, or None if it still runs."""
        deadline = time.monotonic() + seconds
        for line in self._lines:
            line.close()
        for process in self.processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
        return [process.poll() for process in self.processes]


def run_checks(
    run: Run, modules: Sequence[str], start_seconds: float = START_SECONDS, settings: Mapping[str, str] = {}
) -> None:
    """Runs the modules' checks. After one that may have broken the job, new ranks go on with the next."""
    waiting: list[str] | None = None
    for _ in range(1 + MOST_RESTARTS):
        with Job(run, modules, settings=settings) as job:
            answers = job.collect(start_seconds)
            if not run.report("ranks_start", job.problems(answers)):
                break
            if waiting is None:
                waiting = list(filter(run.options.only.search, answers[0].value))
                if not waiting:
                    run.report("selection", ["--only matches no check"])
            if _run_until_broken(run, job, waiting):
                # What is slow to import is slow to unload.
                ends = enumerate(job.wait_for_exit(EXIT_SECONDS * start_seconds / START_SECONDS))
                run.report("ranks_exit", [job.describe(rank, [f"status {end}"]) for rank, end in ends if end != 0])
        if not waiting or time.monotonic() >= run.deadline:
            break
    if waiting:
        run.report("not_run", [", ".join(waiting)])


def _run_until_broken(run: Run, job: Job, waiting: list[str]) -> bool:
    # The first check also pays for compiling kernels.
    seconds = START_SECONDS
    while waiting:
        name = waiting.pop(0)
        answers = job.call(name, seconds=seconds)
        run.report(name, job.problems(answers), answers[0].skipped, answers[0].value or "")
        if any(answer.is_broken for answer in answers):
            return False
        seconds = STEP_SECONDS
    return True
