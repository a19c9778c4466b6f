"""A PostgreSQL server on loopback that lives in a temporary folder."""

from __future__ import annotations

import atexit
import functools
import itertools
import os
import shutil
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from .checks import eventually
from .client import Database
from .installation import (
    UNPRIVILEGED,
    Installation,
    clean_environment,
    free_port,
    run,
    scratch_directory,
)

Settings = Mapping[str, object]

_DEFAULTS: Settings = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "fsync": "off",
    "timezone": "UTC",
    "max_worker_processes": 32,
    "max_prepared_transactions": 8,
}
_STOP_SIGNALS = {"smart": signal.SIGTERM, "fast": signal.SIGINT, "immediate": signal.SIGQUIT}
_database_numbers = itertools.count(1)


class NewServer(Protocol):
    """The type of the `new_server` fixture."""

    def __call__(
        self, settings: Settings | None = None, *, installation: Installation | None = None
    ) -> Server: ...


@functools.cache
def _empty_cluster(major: int) -> Path:
    """Copying a cluster is several times faster than initdb."""
    home = scratch_directory()
    atexit.register(shutil.rmtree, home)
    options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C.UTF-8"]
    initdb = [
        Installation.staged(major).bin("initdb"),
        *options,
        "--data-checksums",
        "--no-sync",
        "data",
    ]
    run(initdb, cwd=home, **UNPRIVILEGED)
    return home / "data"


def _has_exited(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


class Server:
    """Made stopped. As a context manager it starts, and is destroyed with its standbys on exit.

    `settings` may be changed between a stop and a start.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        installation: Installation | None = None,
        primary: Server | None = None,
    ) -> None:
        self.installation = installation or Installation.staged()
        self.major = self.installation.major
        self.port = free_port()
        self.settings = {**_DEFAULTS, **(settings or {})}
        self.home = scratch_directory()
        self.data = self.home / "data"
        self._process: subprocess.Popen[bytes] | None = None
        self._databases: dict[str, Database] = {}
        self._standbys: list[Server] = []
        if primary is None:
            command = ["cp", "-a", str(_empty_cluster(self.major)), "data"]
        else:
            command = [self.bin("pg_basebackup"), "--dbname", primary.database("postgres").dsn]
            command += ["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        run(command, cwd=self.home, **UNPRIVILEGED)

    def __enter__(self) -> Server:
        try:
            return self.start()
        except BaseException:
            shutil.rmtree(self.home)
            raise

    def __exit__(self, *_: object) -> None:
        self.destroy()

    @property
    def log(self) -> str:
        """All that the server has logged."""
        return (self.home / "server.log").read_text(errors="replace")

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def pid(self) -> int:
        assert self._process is not None, "the server was never started"
        return self._process.pid

    def bin(self, program: str) -> str:
        return self.installation.bin(program)

    def run(
        self, program: str, *args: str, stdin: str | None = None, database: str = "postgres"
    ) -> str:
        """Runs one of PostgreSQL's clients against this server and returns its output."""
        target = {"PGHOST": "127.0.0.1", "PGPORT": str(self.port), "PGUSER": "postgres"}
        env = {**clean_environment(), **target, "PGDATABASE": database}
        return run([self.bin(program), *args], input=stdin or "", env=env)

    def start(self) -> Server:
        """Returns once the server takes connections."""
        assert not self.running, "the server is already running"
        settings = {**self.settings, "port": self.port}
        lines = (f"{name} = '{value}'\n" for name, value in settings.items())
        (self.data / "postgresql.conf").write_text("".join(lines))
        with (self.home / "server.log").open("ab") as log:
            self._process = subprocess.Popen(
                [self.bin("postgres"), "-D", str(self.data)],
                cwd=self.home,
                env=clean_environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **UNPRIVILEGED,
            )
        eventually(self._is_ready, timeout=60)
        return self

    def stop(self, mode: str = "fast") -> None:
        """`mode` is as for pg_ctl: smart, fast or immediate."""
        if self._process is not None:
            self._process.send_signal(_STOP_SIGNALS[mode])
            self._process.wait(timeout=60)

    def restart(self, mode: str = "fast") -> None:
        self.stop(mode)
        self.start()

    def signal_all(self, number: signal.Signals) -> list[int]:
        """Signals the postmaster's children, and then the postmaster. Returns the children."""
        listed = Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text()
        children = [int(pid) for pid in listed.split()]
        for pid in [*children, self.pid]:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        return children

    def kill(self) -> None:
        """Sends SIGKILL to every process of the server. `start` then recovers."""
        assert self._process is not None and self.running, "the server is not running"
        # Stopped, the postmaster can neither start another child nor react to a child's death.
        os.kill(self.pid, signal.SIGSTOP)
        children = self.signal_all(signal.SIGKILL)
        self._process.wait()
        eventually(lambda: all(map(_has_exited, children)))

    def standby(self, settings: Settings | None = None) -> Server:
        """A running hot standby that streams from this server."""
        standby = Server(
            {**self.settings, **(settings or {})}, installation=self.installation, primary=self
        )
        self._standbys.append(standby)
        return standby.start()

    def catch_up(self, primary: Server) -> None:
        """Waits until this standby has replayed all that the primary has written."""
        with primary.database("postgres").connect() as conn:
            # A transactional message ends in a commit, which flushes whatever precedes it.
            lsn = conn.one("SELECT pg_logical_emit_message(true, 'catch up', '')::text")
        with self.database("postgres").connect() as conn:
            eventually(lambda: conn.one("SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", lsn))

    def promote(self) -> None:
        with self.database("postgres").connect() as conn:
            assert conn.one("SELECT pg_promote()")

    def database(self, name: str) -> Database:
        """A handle on a database that already exists."""
        return self._databases.setdefault(name, Database(self, name))

    def create_database(
        self, name: str | None = None, *, extension: bool = True, options: str = ""
    ) -> Database:
        """`options` is the rest of CREATE DATABASE, such as `OWNER app`."""
        database = self.database(name or f"test_{next(_database_numbers)}")
        with self.database("postgres").connect() as admin:
            admin.execute(f'CREATE DATABASE "{database.name}" {options}')
        return database.create_extension() if extension else database

    def destroy(self) -> None:
        while self._standbys:
            self._standbys.pop().destroy()
        for database in self._databases.values():
            database.close()
        if self._process is not None and self._process.poll() == -signal.SIGKILL:
            # Only the next start frees the shared memory that a killed server left behind.
            self.start()
        self.stop("immediate")
        shutil.rmtree(self.home)

    def _is_ready(self) -> bool:
        assert self.running, f"the server exited:\n{self.log}"
        with suppress(FileNotFoundError):
            lines = (self.data / "postmaster.pid").read_text().splitlines()
            return len(lines) > 7 and lines[0] == str(self.pid) and lines[7].strip() == "ready"
        return False
