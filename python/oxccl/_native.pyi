from collections.abc import Sequence
from types import TracebackType
from typing import Any, Literal, Protocol, TypeAlias, final

from typing_extensions import Buffer, Self, disjoint_base

__all__ = [
    "Collectives",
    "Communicator",
    "ExpertBuffer",
    "Group",
    "Mail",
    "Outcome",
    "Script",
    "ShownWait",
    "Window",
    "__version__",
    "call_site",
    "new_stream",
    "unique_id",
]
__version__: str

class _DLPack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...

_Array: TypeAlias = Buffer | _DLPack
_Layout: TypeAlias = Literal["expert-major", "rank-major", "flat"]
_Op: TypeAlias = Literal["sum", "prod", "max", "min", "avg"]

def unique_id() -> bytes:
    """A new random id, for one rank to make and to give to the others. It is also their password."""

def call_site() -> str:
    """The file and line of the innermost caller outside oxccl and PyTorch. Empty unless `OXCCL_CALL_SITES` is 1."""

@disjoint_base
class Collectives:
    """The calls, which every rank must make in the same order.

    A call's arrays are contiguous, of one type, and all on the CPU or all on the communicator's GPU. Their shapes do
    not count. On the CPU a call returns when it is complete; on a GPU it is enqueued in the current stream of its
    first array's library.
    """

    @property
    def rank(self) -> int:
        """This rank's number."""
    @property
    def size(self) -> int:
        """The number of ranks."""
    def label(self, name: str, site: str = "") -> None:
        """Has messages, status and traces show the calls from now on as the user's call `name`, made at `site`."""
    def all_reduce(self, array: _Array, out: _Array | None = None, *, op: _Op = "sum") -> None:
        """Every rank gets the reduction of all arrays, in `out` or else in place."""
    def all_reduce_rms_norm(
        self,
        array: _Array,
        out: _Array | None = None,
        *,
        residual: _Array,
        weight: _Array,
        eps: float,
        fp8: tuple[_Array, _Array] | None = None,
        scales_by_column: bool = False,
    ) -> None:
        """Adds the sum of all arrays to `residual`, and writes the RMSNorm of that to `out` or else to `array`.

        A row is as long as `weight`. The type is float32, float16 or bfloat16. For the last two, the result also
        goes to `fp8`, as float8_e4m3fn and a float32 scale for each 128 channels. The scales are [tokens, groups], or
        with `scales_by_column` [groups, at least tokens].
        """
    def reduce(self, array: _Array, out: _Array | None = None, *, root: int, op: _Op = "sum") -> None:
        """The root gets the reduction of all arrays, in `out` or else in place."""
    def broadcast(self, array: _Array, *, root: int) -> None:
        """Every rank's array becomes the root's."""
    def all_gather(self, array: _Array, out: _Array) -> None:
        """Every rank gets all arrays, side by side in rank order. `array` may be this rank's part of `out`."""
    def reduce_scatter(self, array: _Array, out: _Array, *, op: _Op = "sum") -> None:
        """Rank r gets the reduction of part r of all arrays. `out` may be this rank's part of `array`."""
    def all_to_all(self, array: _Array, out: _Array) -> None:
        """Rank r gets part r of all arrays, side by side in rank order."""
    def all_to_all_v(
        self, array: _Array, out: _Array, *, send_counts: Sequence[int], recv_counts: Sequence[int]
    ) -> None:
        """As `all_to_all`, with so many elements in the part for each rank and in the part from each."""
    def gather(self, array: _Array, out: _Array | None, *, root: int) -> None:
        """The root gets all arrays, side by side in rank order. Other ranks may pass None as `out`."""
    def scatter(self, array: _Array | None, out: _Array, *, root: int) -> None:
        """Rank r gets part r of the root's array. Other ranks may pass None as `array`."""
    def barrier(self) -> None:
        """No rank's thread goes on until all have come. It does not wait for streams."""
    def send(self, array: _Array, peer: int) -> None:
        """Sends to `peer`, which receives as many bytes. It may wait for that, so an exchange needs a group."""
    def recv(self, array: _Array, peer: int) -> None:
        """Receives the next message that `peer` sends."""

@final
class Group(Collectives):
    """Calls that make progress together, when its `with` block ends. If one of them is refused, none runs."""

    def __enter__(self) -> Self: ...
    def __exit__(
        self, kind: type[BaseException] | None, value: BaseException | None, trace: TracebackType | None, /
    ) -> None: ...

@final
class ShownWait:
    """A wait that `oxccl status` shows, until it is closed."""

    def warn_if_long(self) -> None: ...
    def close(self) -> None: ...

@final
class Window:
    """Zeros on which large calls copy nothing twice. Take it with `numpy.asarray` or any library's `from_dlpack`."""

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    @property
    def __array_interface__(self) -> dict[str, Any]: ...

@final
class ExpertBuffer:
    """Dispatch to experts and combine, into the caller's arrays. `oxccl.experts` has them for PyTorch.

    The output has a matrix for each of this rank's experts, for each sender, or one in all, and its length gives the
    rows in each. With `send_only` a call waits for no peer, and `receive` must be the buffer's next call.
    """

    def route_length(self, layout: _Layout) -> int:
        """The int32 elements of a route, which a dispatch writes and its combine reads."""
    def dispatch(
        self,
        layout: _Layout,
        *,
        input: _Array,
        ids: _Array,
        output: _Array,
        counts: _Array,
        route: _Array,
        scales: _Array | None = None,
        weights: _Array | None = None,
        output_scales: _Array | None = None,
        output_ids: _Array | None = None,
        output_weights: _Array | None = None,
        sources: _Array | None = None,
        round_scales: bool = False,
        scales_by_column: bool = False,
        send_only: bool = False,
    ) -> None:
        """Sends each token to the ranks of its int64 `ids`. With `output_scales`, the rows arrive as FP8."""
    def combine(
        self,
        layout: _Layout,
        *,
        input: _Array,
        route: _Array,
        output: _Array,
        weights: _Array | None = None,
        send_only: bool = False,
    ) -> None:
        """Returns the rows of `input` to their tokens' ranks, and writes each token's sum to `output`."""
    def receive(self) -> None:
        """Completes the call that was made with `send_only`."""

@final
class Communicator(Collectives):
    """One rank of a group of processes or threads. As a context manager it closes, or aborts after an exception."""

    def __new__(
        cls,
        id: bytes,
        rank: int,
        size: int,
        *,
        device: object = None,
        name: str | None = None,
        timeout: float | None = None,
        max_blocks: int | None = None,
        global_rank: int | None = None,
        group_rank: int | None = None,
    ) -> Self:
        """Joins as `rank`, and returns when all `size` ranks have joined with the same `id`.

        `device` is "cpu", "cuda:N", a GPU's number or a `torch.device`; by default the thread's current GPU, if the
        machine has one. `name` appears in messages. `timeout` is the seconds that set-up or a call waits for a rank.
        `max_blocks` caps the thread blocks of its kernels, unless `NCCL_MAX_CTAS` is set. Messages call this rank
        `global_rank`, which is by default the launcher's, and `group_rank`, which is by default `rank`.
        """
    @staticmethod
    def from_env(*, device: object = None, name: str | None = None, timeout: float | None = None) -> Communicator:
        """Joins the job that `oxccl run`, torchrun, mpirun or srun started. A host's ranks take its GPUs in turn.

        Without a launcher, this process is the only rank.
        """
    @property
    def device(self) -> str:
        """This rank's device: "cpu" or "cuda:N". A communicator on a GPU takes arrays on the CPU too."""
    def group(self) -> Group:
        """A group, for `with comm.group() as group:`."""
    def window(self, shape: int | Sequence[int], dtype: object, *, device: object = None) -> Window:
        """With all ranks: allocates a window, by default on the communicator's device.

        `dtype` is a name such as "bfloat16", or a type of NumPy's, CuPy's or PyTorch's.
        """
    def expert_buffer(
        self, *, experts: int, top_k: int, hidden: int, max_tokens: int, dtype: object, device: object = None
    ) -> ExpertBuffer:
        """With all ranks: allocates what tokens of bfloat16 or float16 pass through on their way to experts."""
    def split(self, color: int | None, key: int = 0, *, name: str | None = None) -> Communicator | None:
        """With all ranks: makes a communicator for each color, with ranks in the order of their keys."""
    def shrink(self, excluded: Sequence[int], *, name: str | None = None) -> Communicator:
        """With all ranks but the excluded: makes a communicator of them. It works after a failure."""
    def rename(self, name: str) -> None:
        """Gives the communicator another name in this rank's messages."""
    def show_wait(self, name: str, peer: int) -> ShownWait:
        """Has `oxccl status` show that the user's call `name` waits for `peer` by other means, such as a store."""
    def set_timeout(self, timeout: float) -> None:
        """Changes the seconds that a call waits for a rank, also for calls that are waiting now."""
    def check(self) -> None:
        """Raises the error that has failed the communicator, if any. It does not wait for calls in streams."""
    def synchronize(self) -> None:
        """Waits for every call that is in a stream, and raises if one has failed."""
    def abort(self) -> None:
        """Ends this rank's calls, from any thread, and leaves."""
    def close(self) -> None:
        """Completes this rank's calls, and leaves. It raises a mismatch that no call has raised yet."""
    def __enter__(self) -> Self: ...
    def __exit__(
        self, kind: type[BaseException] | None, value: BaseException | None, trace: TracebackType | None, /
    ) -> None: ...

# The rest serves the PyTorch backend, and may change.

@final
class Outcome:
    """The end of work that a thread does without the GIL. It holds the work's arrays until it has been waited for."""

    def has_succeeded(self) -> bool:
        """It does not wait."""
    def wait(self) -> bool:
        """Waits for the end, and says whether the work has succeeded."""
    def take(self) -> Any:
        """Waits for the end, and raises the work's error or gives its value. A value is given only once."""

@disjoint_base
class Script(Collectives):
    """Calls on the CPU that run in turn on the communicator's background thread, behind the scripts started before."""

    def __new__(cls, comm: Communicator) -> Self: ...
    @property
    def outcome(self) -> Outcome: ...
    def copy(self, out: _Array, array: _Array) -> None:
        """Copies between tensors of one shape and any strides. Like the next two, it runs in turn with the calls."""
    def bitwise(self, out: _Array, array: _Array, op: str) -> None:
        """Combines `array` into `out`, with `and`, `or` or `xor`."""
    def scale(self, array: _Array, factor: float) -> None: ...
    def all_gather_bytes(self, array: _Array, earlier: Outcome | None = None) -> None:
        """Ends the script by gathering arrays of any lengths. The outcome's value is a `bytearray` from each rank.

        Each part of an `earlier` script must open with the length of its head, in 8 little-endian bytes. All those
        heads follow the array, and then the rest of the first part that has any.
        """
    def start(self) -> None: ...

def new_stream(gpu: int) -> int:
    """The handle of a stream of high priority, which is never destroyed."""

@final
class Mail:
    """Sends and receives on the CPU, beside the calls of `comm`. They match by tag, and then in order."""

    def __new__(cls, comm: Communicator, timeout: float) -> Self: ...
    def send(self, array: _Array, peer: int, tag: int, number: int) -> Outcome: ...
    def recv(self, array: _Array, peer: int | None, tag: int, number: int) -> Outcome:
        """Without a peer, it takes from any. The outcome's value is the sender."""
    def take_ended(self, patience: float) -> list[int]:
        """The numbers of the transfers that have ended. Timeouts need it to be called regularly while any is open."""
    def set_timeout(self, timeout: float) -> None: ...
    def close(self, *, gently: bool) -> None:
        """Ends every open transfer. Gently, what has been sent still arrives."""
