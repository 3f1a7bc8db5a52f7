"""The roll call of `monitored_barrier`. It goes through the store, so it also works while a collective hangs."""

import time
from collections.abc import Callable, Sequence

import torch.distributed as dist

from .errors import RankTimeoutError
from .link import nap

PASSED = "passed"


class RollCall:
    """The first verdict that a rank writes holds for all, even for one that comes later."""

    def __init__(self, store: dist.Store, rank: int, global_ranks: Sequence[int], check: Callable[[], None]) -> None:
        self._store, self._rank, self._global_ranks, self._check = store, rank, global_ranks, check
        self._number = 0

    def attend(self, group: str, timeout: float, names_all_alike: bool) -> None:
        self._number += 1
        store, size, started = self._store, len(self._global_ranks), time.monotonic()
        names, count, verdict = self._keys(self._number)
        store.append(names, f"{self._rank} ")
        if store.add(count, 1) == size and timeout > 0:
            store.compare_set(verdict, "", PASSED)
            # Every rank has left the last roll call.
            for key in self._keys(self._number - 1):
                store.delete_key(key)
        while not store.check([verdict]):
            self._check()
            waited = time.monotonic() - started
            if waited >= timeout:
                missing = sorted(set(range(size)).difference(map(int, store.get(names).split())))
                # The verdict is rank 0's to give, unless it is missing or has stopped.
                if self._rank == 0 or 0 in missing or waited >= 2 * timeout:
                    is_passed = not missing and timeout > 0
                    store.compare_set(verdict, "", PASSED if is_passed else " ".join(map(str, ["missing", *missing])))
                    break
            nap(waited)
        found = store.get(verdict).decode()
        if found != PASSED:
            missing = [int(rank) for rank in found.split()[1:]]
            raise RankTimeoutError(self._explain(group, timeout, missing, names_all_alike), missing)

    def _explain(self, group: str, timeout: float, missing: Sequence[int], names_all_alike: bool) -> str:
        """Programs and PyTorch's tests look for the phrases that Gloo's errors have."""
        message = f"Rank {self._rank} timed out in monitoredBarrier on {group!r}, which allows {timeout:g} s."
        first, rest = (missing, ()) if names_all_alike else (missing[:1], missing[1:])
        if first:
            message += f" {'Ranks' if names_all_alike else 'Rank'} {self._list(first)} failed to pass monitoredBarrier"
            message += f", and so did rank{'s' * (len(rest) > 1)} {self._list(rest)}." if rest else "."
        if self._rank != 0 and self._rank not in missing:
            message += (
                f" Rank {self._rank} successfully reached monitoredBarrier, but received errors while waiting for "
                "send/recv from rank 0, which gives the verdict."
            )
        return message

    def _list(self, ranks: Sequence[int]) -> str:
        in_job = self._global_ranks
        return ", ".join(
            f"{rank}" if in_job[rank] == rank else f"{rank} (global rank {in_job[rank]})" for rank in ranks
        )

    @staticmethod
    def _keys(number: int) -> list[str]:
        return [f"roll call {number} {part}" for part in ("names", "count", "verdict")]
