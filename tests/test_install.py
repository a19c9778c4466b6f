"""Each way to install, outside the checkout, gives a server that runs the README's examples."""

import json
import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from harness import MAJOR, ROOT, Installation, Server, run
from harness.manual import run_examples

VERSION = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]


def packaged(pattern: str) -> str:
    found = list((ROOT / "dist").glob(pattern))
    assert len(found) == 1, f"expected one dist/{pattern}: run make package PG_MAJOR={MAJOR}"
    return str(found[0])


def check_installed(installation: Installation) -> None:
    assert VERSION in run([installation.bin("rate-limit-console"), "--version"])
    with Server(installation=installation) as server:
        conn = server.create_database(extension=False).connect()
        run_examples(conn, ROOT / "README.md")
        version = conn.one("SELECT extversion FROM pg_extension WHERE extname = 'rate_limit'")
        assert version == VERSION


@pytest.fixture
def bare(scratch: Path) -> Installation:
    return Installation.bare(scratch / "postgresql")


@pytest.fixture
def installer(scratch: Path) -> Path:
    run(["tar", "-xf", packaged(f"rate_limit-{VERSION}-pg{MAJOR}-*.tar.gz")], cwd=scratch)
    return next(scratch.glob("rate_limit-*/install.sh"))


def test_deb(bare: Installation, scratch: Path) -> None:
    deb = packaged(f"postgresql-{MAJOR}-rate-limit_{VERSION}_*.deb")
    assert f"postgresql-{MAJOR}, libc6" in run(["dpkg-deb", "--field", deb, "Depends"])
    run(["dpkg-deb", "--extract", deb, "deb"], cwd=scratch)
    debian_layout = {
        "bindir": f"usr/lib/postgresql/{MAJOR}/bin",
        "pkglibdir": f"usr/lib/postgresql/{MAJOR}/lib",
        "sharedir": f"usr/share/postgresql/{MAJOR}",
    }
    for name, path in debian_layout.items():
        shutil.copytree(scratch / "deb" / path, bare.directory(name), dirs_exist_ok=True)
    check_installed(bare)


def test_tarball(bare: Installation, installer: Path) -> None:
    run([str(installer)], env={"PATH": os.defpath, "PG_CONFIG": bare.bin("pg_config")})
    check_installed(bare)


def test_tarball_refuses_another_major_version(bare: Installation, installer: Path) -> None:
    (installer.parent / "PG_MAJOR").write_text("14\n")
    with pytest.raises(RuntimeError, match="this build is for PostgreSQL 14"):
        run([str(installer)], env={"PATH": os.defpath, "PG_CONFIG": bare.bin("pg_config")})
    assert not list(bare.directory("pkglibdir").glob("rate_limit*"))


@pytest.mark.from_clone
@pytest.mark.timeout(1800)
def test_make_install_from_a_clone(scratch: Path) -> None:
    # Paths that stay the same from run to run keep the compiled dependencies valid.
    cache = Path(os.environ["RATE_LIMIT_CACHE"], "clone")
    shutil.rmtree(cache / str(MAJOR), ignore_errors=True)
    bare = Installation.bare(cache / str(MAJOR))
    run(["git", "clone", "--quiet", ROOT.as_uri(), "clone"], cwd=scratch)
    make = ["make", "install", f"PG_CONFIG={bare.bin('pg_config')}"]
    env = {**os.environ, "CARGO_TARGET_DIR": str(cache / "target")}
    subprocess.run(make, cwd=scratch / "clone", env=env, check=True)
    shutil.rmtree(scratch / "clone")
    check_installed(bare)


def test_release_files_name_this_version() -> None:
    meta = json.loads((ROOT / "META.json").read_text())
    assert meta["version"] == meta["provides"]["rate_limit"]["version"] == VERSION
    assert f"\n## {VERSION}\n" in (ROOT / "CHANGELOG.md").read_text()
