"""The check of `TORCH_DISTRIBUTED_DEBUG=DETAIL`. The communicator itself compares only numbers of elements."""

from collections.abc import Sequence

from torch import Tensor

from .cpu import CpuLink
from .errors import InvalidUsageError
from .script import Script

# Whether all ranks must have the same results and the same inputs, for the calls in which not both are so.
_ALIKE = {
    "all_gather": (True, False),
    "reduce_scatter": (False, True),
    "gather": (False, True),
    "gather_single": (False, True),
    "scatter": (True, False),
    "all_to_all": (False, False),
    "all_to_all_single": (False, False),
}


def compare(
    host: CpuLink, group: str, number: int, name: str, results: Sequence[Tensor], inputs: Sequence[Tensor]
) -> None:
    """Waits for all ranks, and raises on each unless they make the same call."""
    alike = [
        it
        for side, is_alike in zip((results, inputs), _ALIKE.get(name, (1, 1)), strict=True)
        if is_alike
        for it in side
    ]
    kinds = sorted({f"{tensor.dtype} on {tensor.device.type}" for tensor in (*results, *inputs)})
    own = f"call {number}, {name}({', '.join([*(str(list(tensor.shape)) for tensor in alike), *kinds])})"
    ranks_of: dict[str, list[int]] = {}

    def exchange(script: Script) -> None:
        def sort() -> None:
            for rank, call in enumerate(script.outcome.take()):
                ranks_of.setdefault(call.decode(), []).append(rank)

        script.all_gather_bytes(own.encode())
        script.last_step = sort

    host.start(exchange, (), ()).wait()
    if len(ranks_of) > 1:
        lines = [f"\n  rank{'s' * (len(it) > 1)} {', '.join(map(str, it))}: {call}" for call, it in ranks_of.items()]
        most = max(ranks_of.values(), key=len)
        odd = sorted(rank for ranks in ranks_of.values() if ranks is not most for rank in ranks)
        raise InvalidUsageError(f"Detected mismatch between collectives on ranks of {group!r}:{''.join(lines)}", odd)
