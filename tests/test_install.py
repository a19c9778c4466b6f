"""Each way to install, outside the checkout, gives a server that runs the README's examples."""

import json
import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from harness import MAJOR, ROOT, Database, Installation, NewServer, Server, run
from harness.installation import clean_environment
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


def test_make_uninstall_removes_all_that_was_installed(bare: Installation, installer: Path) -> None:
    before = set(bare.prefix.rglob("*"))
    run([str(installer)], env={"PATH": os.defpath, "PG_CONFIG": bare.bin("pg_config")})
    assert set(bare.prefix.rglob("*")) > before
    run(["make", "uninstall", f"PG_CONFIG={bare.bin('pg_config')}"], cwd=ROOT)
    assert set(bare.prefix.rglob("*")) == before


def test_make_installcheck(new_server: NewServer, scratch: Path) -> None:
    server = new_server()
    target = {"PGHOST": "127.0.0.1", "PGPORT": str(server.port), "PGUSER": "postgres"}
    make = ["make", "installcheck", f"PG_CONFIG={server.bin('pg_config')}"]
    env = clean_environment() | target | {"REGRESS_OUTPUT": str(scratch)}
    assert "All 1 tests passed" in run(make, cwd=ROOT, env=env)


def test_the_check_of_an_image_passes(empty_db: Database) -> None:
    empty_db.run("psql", "--no-psqlrc", f"--file={ROOT / 'packaging/smoke.sql'}")
    assert empty_db.connect().one("SELECT count(*) FROM rate_limit.logged_counters") == 1


def test_tarball_refuses_another_major_version(bare: Installation, installer: Path) -> None:
    (installer.parent / "PG_MAJOR").write_text("14\n")
    with pytest.raises(RuntimeError, match="this build is for PostgreSQL 14"):
        run([str(installer)], env={"PATH": os.defpath, "PG_CONFIG": bare.bin("pg_config")})
    assert not list(bare.directory("pkglibdir").glob("rate_limit*"))


@pytest.mark.from_clone
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs the git history")
@pytest.mark.timeout(1800)
def test_make_install_from_a_clone(scratch: Path) -> None:
    # Paths that stay the same from run to run keep the compiled dependencies valid.
    cache = Path(os.environ["RATE_LIMIT_CACHE"], "clone")
    shutil.rmtree(cache / str(MAJOR), ignore_errors=True)
    bare = Installation.bare(cache / str(MAJOR))
    run(["git", "clone", "--quiet", ROOT.as_uri(), "clone"], cwd=scratch)
    make = ["make", f"PG_CONFIG={bare.bin('pg_config')}"]
    env = {**os.environ, "CARGO_TARGET_DIR": str(cache / "target")}
    subprocess.run(make, cwd=scratch / "clone", env=env, check=True)
    # As under sudo, the second step has none of the first one's environment, and so no Rust.
    env = {"PATH": os.defpath, "HOME": str(scratch)}
    subprocess.run([*make, "install"], cwd=scratch / "clone", env=env, check=True)
    shutil.rmtree(scratch / "clone")
    check_installed(bare)


def test_release_files_name_this_version() -> None:
    meta = json.loads((ROOT / "META.json").read_text())
    assert meta["version"] == meta["provides"]["rate_limit"]["version"] == VERSION
    node = json.loads((ROOT / "clients/node/package.json").read_text())
    python = tomllib.loads((ROOT / "clients/python/pyproject.toml").read_text())
    assert node["version"] == python["project"]["version"] == VERSION
    assert f"rate-limit_{VERSION}_amd64.deb" in (ROOT / "docs/install.md").read_text()
    assert f"\n## {VERSION}\n" in (ROOT / "CHANGELOG.md").read_text()
