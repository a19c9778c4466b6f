"""What the make targets do on a machine that lacks something, and which PostgreSQL they choose."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import MAJOR, ROOT, Installation, run

SOURCES = ["Makefile", "Cargo.toml", "requirements.txt", "scripts", "packaging"]


@dataclass
class Machine:
    """The scripts without their git history, an empty cache, and stand-ins on the PATH."""

    home: Path

    @property
    def source(self) -> Path:
        return self.home / "source"

    def program(self, name: str, script: str) -> None:
        path = self.home / "bin" / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def postgresql(self, major: int, *, headers: bool = True) -> None:
        self.program("initdb", "")
        self.program(
            "pg_config",
            f'[ "$1" = --version ] && echo "PostgreSQL {major}.1" || echo "{self.home}/bin"',
        )
        if headers:
            (self.home / "bin" / "postgres.h").touch()

    def run(self, *command: str, **variables: str) -> tuple[int, str]:
        env = {
            "PATH": f"{self.home}/bin:{os.defpath}",
            "HOME": str(self.home),
            "RATE_LIMIT_CACHE": str(self.home / "cache"),
            "LIBCLANG_PATH": str(self.home),
            **variables,
        }
        done = subprocess.run(
            command,
            cwd=self.source,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        return done.returncode, done.stdout

    def files(self) -> set[Path]:
        return set(self.home.rglob("*"))


@pytest.fixture
def machine(tmp_path: Path) -> Machine:
    """It has Rust and PostgreSQL 17, and lacks cargo-pgrx. Every attempt to install fails."""
    machine = Machine(tmp_path)
    machine.source.mkdir()
    run(["cp", "-R", *SOURCES, str(machine.source)], cwd=ROOT)
    (tmp_path / "bin").mkdir()
    machine.postgresql(17)
    for name in ("rustfmt", "cc", "pkg-config"):
        machine.program(name, "")
    for name in ("cargo", "sudo", "apt-get", "micromamba"):
        machine.program(name, f'echo "ran {name} $*" >&2; exit 1')
    return machine


@pytest.mark.parametrize("target", ["all", "install"])
def test_make_names_what_is_missing_and_installs_nothing(machine: Machine, target: str) -> None:
    machine.program("pkg-config", "exit 1")
    before = machine.files()
    status, output = machine.run("make", target)
    assert status != 0
    assert "libssl-dev" in output
    assert "cargo install --locked cargo-pgrx --version" in output
    assert "ran " not in output
    assert machine.files() == before


def test_make_run_lists_all_before_it_installs_any(machine: Machine) -> None:
    machine.program("pkg-config", "exit 1")
    _, output = machine.run("make", "run")
    announced = output.partition("ran ")[0]
    assert "about to install" in announced
    assert "libssl-dev" in announced
    assert "cargo-pgrx" in announced


@pytest.mark.parametrize("major", [15, 16, 17, 18])
def test_the_postgresql_on_the_path_is_used(machine: Machine, major: int) -> None:
    machine.postgresql(major)
    assert machine.run("bash", "-c", "source scripts/lib/env.sh; echo $PG_MAJOR")[1] == f"{major}\n"
    _, output = machine.run("scripts/setup", "--check", "test")
    assert "cargo-pgrx" in output
    assert "PostgreSQL" not in output


def test_make_refuses_an_unsupported_postgresql(machine: Machine) -> None:
    machine.postgresql(14)
    assert "PostgreSQL 14 is not supported" in machine.run("make")[1]


def test_no_other_postgresql_stands_in_for_the_given_one(machine: Machine) -> None:
    (machine.home / "bin" / "postgres.h").unlink()
    machine.postgresql(MAJOR, headers=False)
    other = "16" if MAJOR == 15 else "15"
    _, output = machine.run("make", "install", "PG_CONFIG=pg_config", PG_MAJOR=other)
    assert f"lacks the server's headers (on Debian: postgresql-server-dev-{MAJOR})" in output


def test_make_clean_removes_only_what_was_built(machine: Machine) -> None:
    before = machine.files()
    for built in ("target/bundle", "dist"):
        (machine.source / built).mkdir(parents=True)
    assert machine.run("make", "clean")[0] == 0
    assert machine.files() == before


def test_without_the_git_history_earlier_releases_are_skipped(machine: Machine) -> None:
    status, output = machine.run("scripts/build-releases")
    assert status == 0
    assert "the tests that run version 0.1.0 are skipped" in output
    status, output = machine.run("scripts/build-releases", "0.1.0")
    assert status != 0
    assert "needs the git history" in output


def files_of_ours(folder: Path) -> set[Path]:
    return {path for path in folder.rglob("rate[_-]limit*") if not path.is_dir()}


def test_a_private_copy_leaves_out_what_make_install_has_put_there(scratch: Path) -> None:
    installed = Installation.bare(scratch / "installed")
    installed.copy_extension_from(Installation.staged())
    shutil.copy(os.environ["RATE_LIMIT_CONSOLE"], installed.directory("bindir"))
    ours = files_of_ours(installed.prefix)
    assert {"rate_limit.so", "rate-limit-console"} <= {path.name for path in ours}

    env = os.environ | {"PG_CONFIG": installed.bin("pg_config")}
    run([str(ROOT / "scripts/copy-postgresql"), str(scratch / "copy")], env=env)
    assert files_of_ours(scratch / "copy") == set()
    assert files_of_ours(installed.prefix) == ours
