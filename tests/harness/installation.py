"""Where the staged programs are, and the user, folders and ports that servers get."""

import itertools
import os
import pwd
import random
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
MAJOR = int(os.environ["PG_MAJOR"])
OLDEST_MAJOR = int(os.environ["OLDEST_MAJOR"])

_NOBODY = pwd.getpwnam("nobody")
#: Arguments for `subprocess` that drop root, which PostgreSQL and PgBouncer refuse to run as.
UNPRIVILEGED: dict[str, Any] = (
    {"user": _NOBODY.pw_uid, "group": _NOBODY.pw_gid, "extra_groups": []}
    if os.geteuid() == 0
    else {}
)


@dataclass(frozen=True)
class Installation:
    """A private copy of PostgreSQL, as scripts/copy-postgresql makes it."""

    major: int
    prefix: Path

    @classmethod
    def staged(cls, major: int = MAJOR) -> "Installation":
        prefix = Path(os.environ["RATE_LIMIT_STAGE"], str(major))
        if not prefix.exists():
            raise FileNotFoundError(f"{prefix} is missing: run scripts/stage {major}")
        return cls(major, prefix)

    def bin(self, program: str) -> str:
        return str((self.prefix / "bin" / program).resolve())

    def directory(self, name: str) -> Path:
        """`name` is one of pg_config's options, such as pkglibdir."""
        return Path(run([self.bin("pg_config"), f"--{name}"]).strip())

    def copy_extension_from(self, other: "Installation") -> None:
        for name, pattern in [
            ("pkglibdir", "rate_limit.so"),
            ("sharedir", "extension/rate_limit*"),
        ]:
            source = other.directory(name)
            for file in source.glob(pattern):
                shutil.copy(file, self.directory(name) / file.relative_to(source))

    @classmethod
    def bare(cls, prefix: Path) -> "Installation":
        """A new copy, without the extension."""
        run([str(ROOT / "scripts" / "copy-postgresql"), str(prefix)], env=os.environ)
        return cls(MAJOR, prefix)


def clean_environment() -> dict[str, str]:
    """The environment without libpq's variables, which could point at somebody's real server."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PG")}


def run(command: list[str], **options: Any) -> str:
    """Returns a program's output, or fails with all that it printed."""
    options.setdefault("env", clean_environment())
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if done.returncode != 0:
        raise RuntimeError(f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return str(done.stdout)


def scratch_directory() -> Path:
    """A new private folder that belongs to the servers' user. The caller removes it."""
    path = Path(tempfile.mkdtemp(prefix="rate_limit-"))
    if UNPRIVILEGED:
        os.chown(path, UNPRIVILEGED["user"], UNPRIVILEGED["group"])
    return path


def _own_ports() -> Iterator[int]:
    """A port is free from its choice until its server starts, so no two processes share any."""
    own = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(10_000 + own, 32_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
    return itertools.cycle(random.SystemRandom().sample(ports, len(ports)))


_PORTS = _own_ports()


def free_port() -> int:
    """A port below the ephemeral range, so that no client takes it while its server restarts."""
    for port in itertools.islice(_PORTS, 100):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port
    raise RuntimeError("no free port on 127.0.0.1")
