"""The client packages, built and installed outside the checkout, and cached until they change."""

import fcntl
import functools
import hashlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from .client import Database
from .installation import ROOT, clean_environment, run

CACHE = Path(os.environ["RATE_LIMIT_CACHE"], "clients")
_NOT_SOURCE = {"node_modules", "dist", "__pycache__"}


def built(parent: Path, sources: list[str], build: Callable[[Path], None]) -> Path:
    """A folder with a copy of the sources, in which `build` has run."""
    files = sorted(
        file.relative_to(ROOT)
        for source in sources
        for file in [ROOT / source, *(ROOT / source).rglob("*")]
        if file.is_file() and _NOT_SOURCE.isdisjoint(file.relative_to(ROOT).parts)
    )
    contents = [(str(file), (ROOT / file).read_bytes()) for file in files]
    home = parent / hashlib.sha256(repr(contents).encode()).hexdigest()[:16]
    parent.mkdir(parents=True, exist_ok=True)
    with home.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "complete").exists():
            shutil.rmtree(home, ignore_errors=True)
            for name, content in contents:
                (home / name).parent.mkdir(parents=True, exist_ok=True)
                (home / name).write_bytes(content)
            build(home)
            (home / "complete").touch()
    return home


@functools.cache
def python_site() -> Path:
    """A folder for PYTHONPATH, into which pip has built and installed the package."""

    def install(home: Path) -> None:
        options = ["--no-index", "--no-deps", "--no-build-isolation", "--target", "site"]
        run([sys.executable, "-m", "pip", "install", *options, "./clients/python"], cwd=home)

    return built(CACHE, ["clients/python"], install) / "site"


@functools.cache
def _oldest_python_peers() -> Path:
    pins = "tests/clients/python/oldest.txt"

    def install(home: Path) -> None:
        options = ["--no-deps", "--target", "site", "--requirement", pins]
        run([sys.executable, "-m", "pip", "install", *options], cwd=home)

    return built(CACHE, [pins], install) / "site"


#: The ends of the ranges of versions that the Python package supports.
PYTHON_ENDS = ["oldest", "newest"]


def python_environment(end: str = "newest") -> dict[str, str]:
    """For a program that imports the package, with its peers at one of `PYTHON_ENDS`."""
    folders = [python_site(), _oldest_python_peers()] if end == "oldest" else [python_site()]
    return clean_environment() | {"PYTHONPATH": os.pathsep.join(map(str, folders))}


def load_client_rules(db: Database) -> Database:
    with db.connect() as conn:
        conn.execute((ROOT / "tests/clients/rules.sql").read_text())
    return db


@pytest.fixture
def client_db(db: Database) -> Database:
    """A database with the rules.sql of tests/clients."""
    return load_client_rules(db)
