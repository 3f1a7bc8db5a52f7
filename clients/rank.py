"""One rank's process: it imports the modules that hold its steps, and runs each step that the launcher asks for."""

import faulthandler
import importlib
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

Step = TypeVar("Step", bound=Callable[..., Any])


@dataclass(frozen=True)
class Place:
    """A rank's place in its job. All ranks share the folder."""

    rank: int
    size: int
    on_gpu: bool
    folder: Path

    @property
    def log(self) -> Path:
        return self.folder / f"rank{self.rank}.log"


@dataclass
class Answer:
    """How a step ended on one rank."""

    value: Any = None
    problems: list[str] = field(default_factory=list)
    skipped: str = ""
    # Whether the rank's communicators may be of no more use.
    is_broken: bool = False


class Skip(Exception):
    """The check cannot run here."""


place: Place
_steps: dict[str, Callable[..., Any]] = {}
_checks: list[str] = []
_problems: list[str] = []


def step(function: Step) -> Step:
    """Lets the launcher call a function by its name."""
    _steps[function.__name__] = function
    return function


def check(function: Step) -> Step:
    """A step that the launcher runs in the order of definition."""
    _checks.append(function.__name__)
    return step(function)


def expect(holds: bool, problem: str) -> None:
    """Fails the step without leaving it, since the other ranks would wait for this one's next call."""
    if not holds:
        callers = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
        _problems.append("".join(traceback.format_list(callers)) + problem)


def expect_oxccl_in_log() -> None:
    """Only oxccl writes this line, and only for a communicator that it serves."""
    line = re.compile(rf"oxccl \S+: rank {place.rank} of {place.size} joined")
    expect(bool(line.search(place.log.read_text(errors="replace"))), "oxccl logged no communicator")


def from_first_rank(name: str, make: Callable[[], bytes]) -> bytes:
    """What rank 0 makes, such as a unique id. A name serves once."""
    path = place.folder / name
    if place.rank == 0:
        path.with_suffix(".draft").write_bytes(make())
        path.with_suffix(".draft").rename(path)
    while not path.exists():
        time.sleep(0.01)
    return path.read_bytes()


def _run(name: str, arguments: tuple[Any, ...]) -> Answer:
    _problems.clear()
    try:
        return Answer(_steps[name](*arguments), _problems[:2])
    except Skip as reason:
        return Answer(skipped=str(reason))
    except Exception as error:
        # PyTorch and CuPy both raise the library's errors as RuntimeError.
        return Answer(problems=[*_problems[:1], traceback.format_exc()], is_broken=isinstance(error, RuntimeError))


def serve() -> None:
    """Answers the launcher until it hangs up. The first answer is the list of checks."""
    global place
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    launcher = Connection(int(sys.argv[1]))
    place, modules = launcher.recv()
    for module in modules:
        importlib.import_module(module)
    launcher.send(Answer(_checks))
    while True:
        try:
            name, arguments, is_caught = launcher.recv()
        except EOFError:
            return
        launcher.send(_run(name, arguments) if is_caught else Answer(_steps[name](*arguments)))
