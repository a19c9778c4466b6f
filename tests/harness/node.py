"""The Node package's tarball, installed beside the oldest or the newest of its peers."""

import functools
import shutil
from pathlib import Path

from .installation import run
from .packages import CACHE, built

TESTS = "tests/clients/node"
#: The ends of the peer ranges. Each is a folder of TESTS, with a lock file.
ENDS = ["newest", "oldest"]
_NPM = ["npm", "--no-audit", "--no-fund"]


@functools.cache
def _tarball() -> Path:
    """Packed with nothing but the package's own folder."""

    def pack(home: Path) -> None:
        run([*_NPM, "pack", "--pack-destination", str(home)], cwd=home / "clients/node")
        shutil.rmtree(home / "clients")

    (tarball,) = built(CACHE, ["clients/node"], pack).glob("*.tgz")
    return tarball


@functools.cache
def _peers(end: str) -> Path:
    def install(home: Path) -> None:
        run([*_NPM, "ci", "--ignore-scripts"], cwd=home / TESTS / end)

    return built(CACHE, [f"{TESTS}/{end}"], install) / TESTS / end


def tool(name: str) -> str:
    """A program such as tsc or jest."""
    return str(_peers("newest") / "node_modules/.bin" / name)


@functools.cache
def node_project(end: str) -> Path:
    """A compiled copy of TESTS, which has installed the tarball and finds the peers above it."""

    def install(home: Path) -> None:
        (home / "package.json").write_text('{"type": "module"}')
        run([*_NPM, "install", "--offline", "--legacy-peer-deps", str(_tarball())], cwd=home)
        # The tests are written to the newest types.
        run([tool("tsc"), *([] if end == "newest" else ["--noCheck"])], cwd=home / TESTS)

    return built(_peers(end), ["clients/node", TESTS], install) / TESTS
