"""The flight recorder: the process's last calls, in the format that PyTorch dumps and `torchfrtrace` reads.

PyTorch's own recorder takes entries only from C++, so its two functions that dump are made to add these.
"""

import contextlib
import functools
import itertools
import json
import logging
import os
import pickle
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import AbortedError, Error, InvalidArgumentError
from .._native import __version__
from .work import CpuWork

FORMAT_VERSION = "2.10"
# How often a rank that is in no call looks whether its groups have failed.
WATCH_SECONDS = 0.5
# A rank sets this key of its group's store when one of its calls has failed.
FAILED = "dump"

# The calls that `torchfrtrace` knows by other names.
_NAMES = {
    "all_reduce_coalesced": "allreduce_coalesced",
    "all_gather_single": "_all_gather_base",
    "all_gather_coalesced": "ALLGATHER_coalesced",
    "reduce_scatter_single": "_reduce_scatter_base",
    "gather_single": "gather",
    "all_to_all_single": "all_to_all",
    "barrier": "all_reduce_barrier",
}


def _setting(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def capacity() -> int:
    """How many calls the environment wants kept."""
    text = _setting("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE").strip()
    return int(text) if text.isdecimal() else 0


class Recorder:
    def __init__(self) -> None:
        self.entries: deque[dict[str, Any]] = deque(maxlen=capacity())
        self.tracks: list[Track] = []
        self.numbers = itertools.count()
        self._dumping = threading.Lock()
        c10d = torch._C._distributed_c10d
        pickled, as_json = c10d._dump_fr_trace, c10d._dump_fr_trace_json

        def dump(includeCollectives: Any = None, includeStackTraces: Any = None, onlyActive: Any = None) -> bytes:
            theirs = pickle.loads(pickled(includeCollectives, includeStackTraces, onlyActive))
            return pickle.dumps(self._add_to(theirs, includeCollectives, includeStackTraces, onlyActive))

        def dump_json(includeCollectives: Any = None, onlyActive: Any = None) -> bytes:
            theirs = json.loads(as_json(includeCollectives, onlyActive))
            return json.dumps(self._add_to(theirs, includeCollectives, False, onlyActive)).encode()

        c10d._dump_fr_trace, c10d._dump_fr_trace_json = dump, dump_json
        self._dump = dump

    def write(self, track: "Track") -> bool:
        """Writes this rank's file if this is the group's first failure, and says whether it is."""
        cache = _setting("XDG_CACHE_HOME") or "~/.cache"
        prefix = _setting("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
        path = Path(f"{prefix or f'{cache}/torch/comm_lib_trace_rank_'}{track.global_rank}").expanduser()
        with self._dumping:
            if track.has_failed:
                return False
            track.has_failed = True
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self._dump())
            except OSError as error:
                logging.getLogger("oxccl").error("cannot write the flight recorder's dump: %s", error)
            else:
                logging.getLogger("oxccl").warning("the flight recorder's dump is in %s", path)
        return True

    def _add_to(self, dump: dict[str, Any], has_entries: Any, has_frames: Any, only_active: Any) -> dict[str, Any]:
        dump["comm_lib_version"] = dump.get("comm_lib_version") or f"oxccl {__version__}"
        for key, part in (("pg_config", Track.config), ("pg_status", Track.status)):
            dump[key] = {**(dump.get(key) or {}), **dict(map(part, self.tracks))}
        if has_entries is not False:
            wanted = [it for it in self.entries.copy() if not (only_active and it["retired"])]
            own = [{key: it[key] for key in it if key != "frames" or has_frames is not False} for it in wanted]
            dump["entries"] = sorted([*dump.get("entries", ()), *own], key=lambda entry: entry["time_created_ns"])
        return dump


_recorder = functools.cache(Recorder)


class Track:
    """One group's part of the record. `check` raises once the group has failed."""

    def __init__(self, group: Any, global_ranks: Sequence[int], store: dist.Store, check: Callable[[], None]) -> None:
        self._store = store
        self.recorder, self.has_failed = _recorder(), False
        self.id, self.global_rank = len(self.recorder.tracks), global_ranks[group.rank()]
        self.names = group.getGroupName(), group.getGroupDesc()
        self.last_enqueued = self.last_completed = -1
        self._global_ranks, self._rank, self._transfers = list(global_ranks), group.rank(), 0
        self.recorder.tracks.append(self)
        # The rank that the others have waited for in vain is in no call, and its dump is the one that shows why.
        threading.Thread(target=self._watch, args=[check], name="oxccl recorder", daemon=True).start()

    def config(self) -> tuple[str, dict[str, str]]:
        return self.names[0], {"name": self.names[0], "desc": self.names[1], "ranks": str(self._global_ranks)}

    def status(self) -> tuple[str, dict[str, int]]:
        numbers = {"enqueued": self.last_enqueued, "started": self.last_enqueued, "completed": self.last_completed}
        return f"oxccl {self.id}", {f"last_{state}_collective": number for state, number in numbers.items()}

    def begin(
        self,
        name: str,
        number: int,
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        peer: int | None,
        timeout: float,
    ) -> "Entry":
        is_transfer = name in ("send", "recv")
        if is_transfer:
            self._transfers += 1
            name += f" {self._rank}{'->' if name == 'send' else '<-'}{-1 if peer is None else peer}"
        else:
            self.last_enqueued = number
        sides = {"input": inputs or results, "output": results or inputs}
        sizes = {side: [list(tensor.shape) for tensor in tensors] for side, tensors in sides.items()}
        if name in ("all_gather", "reduce_scatter"):
            name, sizes = _with_lists_joined(name, sizes, sides["output" if name == "all_gather" else "input"])
        frames = traceback.walk_stack(sys._getframe(1))
        fields = {
            "record_id": next(self.recorder.numbers),
            "pg_id": self.id,
            "process_group": self.names,
            "thread_name": threading.current_thread().name,
            "thread_id": str(threading.get_ident()),
            "collective_seq_id": number,
            "p2p_seq_id": self._transfers,
            "op_id": number + self._transfers,
            # `torchfrtrace` refuses the name of any library that it does not know.
            "profiling_name": f"nccl:{_NAMES.get(name, name)}",
            "time_created_ns": time.time_ns(),
            **{f"{side}_sizes": sizes[side] for side in sides},
            **{f"{side}_dtypes": [_type_name(it.dtype) for it in sides[side][: len(sizes[side])]] for side in sides},
            "state": "scheduled",
            "time_discovered_started_ns": None,
            "time_discovered_completed_ns": None,
            "retired": False,
            "timeout_ms": int(timeout * 1000),
            "is_p2p": is_transfer,
            "frames": [{"name": it.f_code.co_name, "filename": it.f_code.co_filename, "line": at} for it, at in frames],
        }
        self.recorder.entries.append(fields)
        return Entry(self, fields, is_on_cpu=all(tensor.is_cpu for tensor in sides["output"]))

    def note_error(self, error: BaseException) -> None:
        """Has all ranks write their files, if the error is a failure."""
        is_failure = isinstance(error, Error) and not isinstance(error, (AbortedError, InvalidArgumentError))
        if is_failure and self.recorder.write(self):
            with contextlib.suppress(RuntimeError):
                self._store.set(FAILED, "")
            # A launcher ends all ranks as soon as this one exits.
            time.sleep(2 * WATCH_SECONDS)

    def _watch(self, check: Callable[[], None]) -> None:
        """Only the store tells of a failure on the GPU. It may go away ahead of the group, which is no failure."""
        while not self.has_failed:
            time.sleep(WATCH_SECONDS)
            try:
                check()
                if self._store.check([FAILED]):
                    self.recorder.write(self)
            except AbortedError:
                return
            except Error:
                self.recorder.write(self)
            except RuntimeError:
                return


class Entry:
    """A call on a GPU stays `scheduled`, since only an event in its stream could tell more."""

    def __init__(self, track: Track, fields: dict[str, Any], is_on_cpu: bool) -> None:
        self._track, self._fields, self._is_on_cpu = track, fields, is_on_cpu

    def follow(self, work: dist.Work) -> None:
        work.before_end(self.end) if isinstance(work, CpuWork) else self.end(None)

    def end(self, error: BaseException | None) -> None:
        if error is None and self._is_on_cpu:
            self._fields.update(state="completed", retired=True, time_discovered_completed_ns=time.time_ns())
            if not self._fields["is_p2p"]:
                self._track.last_completed = self._fields["collective_seq_id"]
        elif error is not None:
            self._track.note_error(error)


def _with_lists_joined(
    name: str, sizes: dict[str, list[list[int]]], parts: Sequence[Tensor]
) -> tuple[str, dict[str, list[list[int]]]]:
    """The analysis expects one tensor for a list, and the same sizes on all ranks."""
    whole = [[sum(part.numel() for part in parts)]]
    if len({part.shape for part in parts}) > 1:
        from torch.distributed.flight_recorder.components.types import COLLECTIVES

        # PyTorch 2.11 knows no other call with uneven parts.
        return f"{name}_v" if f"{name}_v" in COLLECTIVES else "all_to_all", dict.fromkeys(sizes, whole)
    return name, {**sizes, "output" if name == "all_gather" else "input": whole}


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    """As C++ writes it, such as `Float`."""
    return str(torch.empty(0, dtype=dtype, device="cpu").type()).removeprefix("torch.").removesuffix("Tensor")
