"""Follows the guides as a reader would, and checks that their commands print what the guides show.

A `python` block that starts with `# NAME.py` is saved under that name. The `$` lines of `console` blocks run in one
shell for each guide. Each must succeed and print every line shown below it, in any order, since ranks' lines mix.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import SkipTest

from sybil import Example, Sybil
from sybil.parsers.markdown import CodeBlockParser, SkipParser

PATIENCE_SECONDS = 240

# What differs between runs and machines: hosts, process ids, measured figures and the processor's instructions.
VARYING = re.compile(
    r"host [^\s,)]+|\S+:\d+(?= oxccl )|(pid|job) \d+|\b\d+\.\d\d? ?(ns|us|ms|s)\b|(?<=on the CPU) \([^)]*\)"
)


def essence(line: str) -> str:
    return " ".join(VARYING.sub("_", line).split())


class Reader:
    """A shell in an empty folder, beside the examples that cargo has built."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.has_background_job = folder, False
        (folder / "target").symlink_to(Path(os.environ.get("CARGO_TARGET_DIR", "target")).resolve())
        self.shell = subprocess.Popen(
            ["bash"], cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )

    def leave(self) -> None:
        os.killpg(self.shell.pid, signal.SIGTERM)
        self.shell.wait()

    def save(self, example: Example) -> None:
        if name := re.match(r"# (\w+\.py)\n", example.parsed):
            (self.folder / name[1]).write_text(example.parsed)

    def follow(self, example: Example) -> None:
        for entry in re.split(r"(?m)^\$ ", example.parsed)[1:]:
            command, *shown = entry.splitlines()
            print(f"  $ {command}", flush=True)
            deadline = time.monotonic() + PATIENCE_SECONDS
            # A job in the background takes its time to get to where the guide looks at it.
            while flaw := self.flaw_of(command, shown):
                if not self.has_background_job or time.monotonic() > deadline:
                    sys.exit(f"{example.path}:{example.line}: `{command}` {flaw}")
                time.sleep(1)
            if command.endswith("&") or command.startswith("kill "):
                self.has_background_job = command.endswith("&")

    def flaw_of(self, command: str, shown: list[str]) -> str | None:
        assert self.shell.stdin and self.shell.stdout
        output = self.folder / ".output"
        output.unlink(missing_ok=True)
        signal.alarm(PATIENCE_SECONDS)
        print(f"{{ {command}\n}} </dev/null >{output} 2>&1; echo $?", file=self.shell.stdin, flush=True)
        status, printed = int(self.shell.stdout.readline()), output.read_text()
        found = {essence(line) for line in printed.splitlines()}
        missing = [line for line in shown if line not in ("", "...") and essence(line) not in found]
        if status != 0:
            return f"exited with {status}:\n{printed}"
        return f"did not print\n{missing[0]}\nbut\n{printed}" if missing else None


def check(guide: Path) -> None:
    print(guide)
    with tempfile.TemporaryDirectory() as folder:
        reader = Reader(Path(folder))
        parsers = [CodeBlockParser("python", reader.save), CodeBlockParser("console", reader.follow), SkipParser()]
        document = Sybil(parsers).parse(guide)
        document.namespace["slow"] = "OXCCL_TEST_SLOW" in os.environ
        try:
            for example in document.examples():
                try:
                    example.evaluate()
                except SkipTest as reason:
                    print(f"  line {example.line} is skipped, since {reason}")
        finally:
            reader.leave()


if __name__ == "__main__":
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("that command did not end"))
    for name in sys.argv[1:]:
        check(Path(name))
