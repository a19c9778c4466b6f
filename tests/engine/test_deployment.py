"""Behind PgBouncer, on a server with no slot for the worker, and from a folder of its own."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness import (
    FROZEN,
    MAJOR,
    Conn,
    Database,
    Installation,
    NewServer,
    Server,
    eventually,
    in_parallel,
)
from harness.calls import define, flood, left
from harness.pgbouncer import pgbouncer
from harness.rules import fixed, quota, rule
from harness.storage import TABLES, stored, workers

NO_WORKERS = {"max_worker_processes": 0}


@pytest.fixture
def pooler(db: Database) -> Iterator[str]:
    """The address of a PgBouncer in transaction mode, with three connections to `db`."""
    with pgbouncer(db) as dsn:
        yield dsn


def test_through_pgbouncer_in_transaction_mode(conn: Conn, pooler: str) -> None:
    conn.define("r", [rule(quota(100)), rule(quota(1000), name="tries", counts="attempts")])

    def work(_: int) -> int:
        with Conn.connect(pooler, autocommit=True, prepare_threshold=None) as client:
            for _ in range(5):
                with client.transaction(force_rollback=True):
                    assert client.allow("r", cost=0.5)
            return sum(client.allow("r") for _ in range(7))

    assert sum(in_parallel(12, work)) == 84
    assert [entry["remaining"] for entry in conn.peek("r")["rules"]] == [16, 886]
    define(conn, quota(85))
    with Conn.connect(pooler, autocommit=True, prepare_threshold=None) as client:
        assert [client.allow("r") for _ in range(3)] == [True, False, False]


@pytest.mark.parametrize("storage", TABLES)
def test_with_no_worker_a_restart_loses_nothing(new_server: NewServer, storage: str) -> None:
    db = new_server({**FROZEN, **NO_WORKERS}).create_database()
    conn = db.connect()
    define(conn, quota(5), key="{id}", storage=storage)
    conn.define("login", [rule(quota(1), key="{id}", storage=storage, block_for=600)])
    conn.consume("r", {"id": "written"})
    conn.execute("SET default_transaction_read_only = on")
    conn.consume("r", {"id": "read only"})
    with conn.transaction(force_rollback=True):
        assert [flood(conn, "login", 0, 3000), flood(conn, "login", 0, 1)] == [3000, 0]
    assert workers(conn) == 0
    db.server.restart("fast")
    conn = db.connect()
    assert [left(conn, {"id": id}) for id in ("written", "read only")] == [4, 4]
    assert conn.consume("login", {"id": 0})["reason"] == "blocked"
    assert flood(conn, "login", 0, 3000) == 0


def test_with_no_worker_commits_save_and_clean_for_others(new_server: NewServer) -> None:
    db = new_server(NO_WORKERS).create_database()
    conn, reader = db.connect(), db.connect()
    define(conn, quota(10**9), storage="unlogged")
    conn.define("lasting", [rule(quota(5))])
    conn.define("brief", [rule(fixed(1, 0.2), key="{id}")])
    reader.execute("BEGIN READ ONLY; SELECT rl_consume('lasting'); COMMIT")
    flood(conn, "brief", 0, 200)
    eventually(lambda: conn.allow("r") and [stored(conn, table) for table in TABLES] == [1, 1])


@pytest.mark.skipif(MAJOR < 18, reason="extension_control_path is new in 18")
def test_mounted_beside_the_server_as_by_cloudnativepg(scratch: Path) -> None:
    staged, mounted = Installation.staged(), scratch / "rate-limit"
    (mounted / "lib").mkdir(parents=True)
    (mounted / "share/extension").mkdir(parents=True)
    shutil.copy(staged.directory("pkglibdir") / "rate_limit.so", mounted / "lib")
    for file in staged.directory("sharedir").glob("extension/rate_limit*"):
        shutil.copy(file, mounted / "share/extension")
    paths = {
        "extension_control_path": f"$system:{mounted}/share",
        "dynamic_library_path": f"$libdir:{mounted}/lib",
    }
    with Server(paths, installation=Installation.bare(scratch / "postgresql")) as server:
        conn = server.create_database().connect()
        define(conn, quota(10**9), counts="attempts")
        eventually(lambda: conn.allow("r") and workers(conn) == 1)
        eventually(lambda: stored(conn, "logged") == 1)
