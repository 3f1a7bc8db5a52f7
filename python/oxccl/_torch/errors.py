"""oxccl's errors as the backend raises them: each is also PyTorch's `DistBackendError`, and so a `DistError`."""

import torch.distributed as dist

from .. import _errors


class Error(_errors.Error, dist.DistBackendError):
    pass


class InvalidArgumentError(_errors.InvalidArgumentError, Error):
    pass


class InvalidUsageError(_errors.InvalidUsageError, Error):
    pass


class RemoteError(_errors.RemoteError, Error):
    pass


class RankTimeoutError(_errors.RankTimeoutError, Error):
    pass


class AbortedError(_errors.AbortedError, Error):
    pass


class SystemCallError(_errors.SystemCallError, Error):
    pass


class DeviceError(_errors.DeviceError, Error):
    pass


_KINDS = {kind.__bases__[0]: kind for kind in (Error, *Error.__subclasses__())}


def translate(error: _errors.Error) -> Error:
    """The backend's error for one of the communicator's."""
    if isinstance(error, Error):
        return error
    advice = "\nThe process group's timeout has passed." if isinstance(error, TimeoutError) else ""
    return _KINDS[type(error)](f"{error}{advice}", error.ranks).with_traceback(error.__traceback__)
