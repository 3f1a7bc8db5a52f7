"""maturin's build backend, with the tree of `cargo xtask install` laid out inside the package first."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin
from maturin import (  # noqa: F401
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

HOME = Path("python/oxccl/home")


def lay_out_home() -> None:
    shutil.rmtree(HOME, ignore_errors=True)
    subprocess.run(["cargo", "xtask", "install", "--no-links", "--prefix", HOME], check=True)


def build_wheel(*arguments: Any, **options: Any) -> str:
    lay_out_home()
    return maturin.build_wheel(*arguments, **options)


def build_editable(*arguments: Any, **options: Any) -> str:
    lay_out_home()
    return maturin.build_editable(*arguments, **options)
