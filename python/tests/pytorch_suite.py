"""The distributed tests that come with PyTorch, set up to run on a backend in ranks that stay up between them."""

import os
import time
import unittest
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal import common_distributed, common_utils

SIZE = 3

# They decide by the backend's name, as they are imported, whether to run. So they are imported for Gloo. Those that
# want 8 ranks need only one that is outside their group.
with (
    mock.patch.dict(os.environ, BACKEND="gloo", WORLD_SIZE=str(SIZE), INIT_METHOD="file://"),
    mock.patch.object(common_distributed, "skip_if_small_worldsize", lambda test: test),
    warnings.catch_warnings(),
):
    warnings.simplefilter("ignore")
    from torch.testing._internal.distributed import distributed_test


class Case(distributed_test.DistributedTest._DistTestBase, common_utils.TestCase):
    """In place of PyTorch's own base class, which starts processes for each test."""

    __test__ = False
    world_size = SIZE

    def __init__(self, name: str, rank: int, folder: Path, patience: timedelta) -> None:
        super().__init__(name)
        self.rank, self.file_name, self.init_method = rank, str(folder / "file"), f"file://{folder}/store"
        self._folder, self._patience, self._barriers = folder, patience, 0

    def _barrier(self, wait_for: int | None = None, timeout: float | None = None) -> None:
        """PyTorch's looks only ten times a second."""
        self._barriers += 1
        paths = [self._folder / f"barrier {self._barriers} {rank}" for rank in range(SIZE)]
        paths[self.rank].touch()
        deadline = time.monotonic() + self._patience.total_seconds()
        while not all(path.exists() for path in paths):
            assert time.monotonic() < deadline, "not all ranks came to the barrier"
            time.sleep(0.002)


def names() -> list[str]:
    """Of the tests that Gloo is not excused from in advance."""
    tests = {name: getattr(Case, name) for name in unittest.TestLoader().getTestCaseNames(Case)}
    return [name for name, test in tests.items() if not getattr(test, "__unittest_skip__", False)]


def run(name: str, backend: str, rank: int, folder: Path, patience: timedelta) -> str | None:
    """Runs a rank's part of a test in a new default group, and gives the reason if the test skips itself."""
    case, level = Case(name, rank, folder, patience), dist.get_debug_level()
    (folder / "test_dir").mkdir(exist_ok=True)
    # These use the name only to choose between a model on the CPU and one on a GPU.
    distributed_test.BACKEND = "gloo" if name.startswith("test_accumulate_gradients") else backend
    distributed_test.INIT_METHOD = case.init_method
    for backends in common_distributed.DistTestCases.backend_feature.values():
        backends.add(backend)
    with mock.patch.dict(os.environ, BACKEND=backend, WORLD_SIZE=str(SIZE), TEMP_DIR=str(folder)):
        dist.init_process_group(backend, case.init_method, patience, SIZE, rank)
        torch.manual_seed(common_utils.SEED or 0)
        reason = None
        try:
            getattr(case, name)()
        except unittest.SkipTest as skip:
            reason = str(skip)
        except SystemExit as end:
            reason = next(it.message for it in common_distributed.TEST_SKIPS.values() if it.exit_code == end.code)
        case._barrier()
        dist.destroy_process_group()
    dist.set_debug_level(level)
    return reason
