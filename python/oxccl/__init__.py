"""Collective communication on CPUs and GPUs, for the arrays of NumPy, PyTorch, CuPy and others."""

from ._errors import (
    AbortedError,
    DeviceError,
    Error,
    InvalidArgumentError,
    InvalidUsageError,
    RankTimeoutError,
    RemoteError,
    SystemCallError,
)
from ._home import home, preload
from ._native import Collectives, Communicator, ExpertBuffer, Group, Window, __version__, unique_id

__all__ = [
    "AbortedError",
    "Collectives",
    "Communicator",
    "DeviceError",
    "Error",
    "ExpertBuffer",
    "Group",
    "InvalidArgumentError",
    "InvalidUsageError",
    "RankTimeoutError",
    "RemoteError",
    "SystemCallError",
    "Window",
    "__version__",
    "home",
    "preload",
    "unique_id",
]
