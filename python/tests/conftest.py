"""A test that takes `rank`, `cpu_rank`, `gpu_rank`, `bare_rank` or `new_rank` is run by every rank of a job."""

from collections.abc import Callable, Iterator

import pytest
import torch
from ranks import Ranks

Jobs = Callable[[int, str], Ranks]


@pytest.fixture(scope="session")
def jobs() -> Iterator[Jobs]:
    started: dict[tuple[int, str], Ranks] = {}

    def job(size: int, device: str) -> Ranks:
        if device == "cuda" and not torch.cuda.is_available():
            pytest.skip("there is no GPU")
        return started.setdefault((size, device), Ranks(size, device))

    yield job
    for ranks in started.values():
        ranks.stop()


@pytest.fixture(params=["cpu", "cuda"])
def rank(request: pytest.FixtureRequest, jobs: Jobs) -> Ranks:
    return jobs(3, request.param)


@pytest.fixture
def cpu_rank(jobs: Jobs) -> Ranks:
    return jobs(3, "cpu")


@pytest.fixture(params=["cuda"])
def gpu_rank(jobs: Jobs) -> Ranks:
    return jobs(3, "cuda")


@pytest.fixture(scope="module")
def bare_rank() -> Iterator[Ranks]:
    """Three ranks on the CPU, in which each test makes and destroys its own default group."""
    ranks = Ranks(3, "cpu")
    yield ranks
    ranks.stop()


@pytest.fixture
def new_rank() -> Iterator[Ranks]:
    """Four ranks on the CPU, which the test may break."""
    ranks = Ranks(4, "cpu")
    yield ranks
    ranks.stop()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    code = pyfuncitem.function.__code__
    arguments = {name: pyfuncitem.funcargs[name] for name in code.co_varnames[: code.co_argcount]}
    for name, value in arguments.items():
        if isinstance(value, Ranks):
            value.run(pyfuncitem.function, name, {key: it for key, it in arguments.items() if key != name})
            return True
    return None
