"""Load, stuck commits and crashes."""

import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from .calls import define
from .checks import eventually
from .client import FROZEN, Conn, Database
from .installation import clean_environment
from .rules import quota

LIMIT = 10**9
CLIENTS = 4
#: A synchronous standby that is down. Only a transaction that asks for it waits.
STANDBY_DOWN = {**FROZEN, "synchronous_standby_names": "absent", "synchronous_commit": "local"}
NO_WORKERS = {"max_worker_processes": 0}


def stick_a_commit(db: Database, charge: str) -> int:
    """Leaves a commit waiting for the standby, and returns its process's id."""
    stuck, observer = db.connect(), db.connect()
    pid = stuck.info.backend_pid
    stuck.pgconn.send_query(f"SET synchronous_commit = on; SELECT {charge}".encode())
    waiting = "SELECT wait_event = 'SyncRep' FROM pg_stat_activity WHERE pid = %s"
    eventually(lambda: observer.one(waiting, pid))
    observer.close()
    return pid


def crash_once(db: Database, condition: str) -> Conn:
    """Kills the server once `rate_limit.health` says so, and the WAL so far has been written."""
    conn = db.connect()
    idle = """NOT EXISTS (SELECT FROM pg_stat_activity
                          WHERE pid = worker_pid AND backend_xid IS NOT NULL)"""
    for _ in range(2):
        eventually(lambda: conn.one(f"SELECT {condition} AND {idle} FROM rate_limit.health"))
    written = conn.one("SELECT pg_current_wal_insert_lsn()::text")
    conn.one("SELECT pg_logical_emit_message(true, 'flush', '')")
    eventually(lambda: conn.one("SELECT pg_current_wal_flush_lsn() >= %s::pg_lsn", written))
    db.server.kill()
    db.server.start()
    return db.connect()


def create_orders(conn: Conn) -> None:
    """Each row of `orders` costs its tenant one unit of a logged quota."""
    define(conn, quota(LIMIT), key="{tenant}")
    conn.execute("""CREATE TABLE orders (tenant int);
        CREATE TRIGGER guard AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION rl_guard('r')""")


@contextmanager
def running(db: Database, script: str) -> Iterator[None]:
    """pgbench runs a script meanwhile."""
    command = [
        db.server.bin("pgbench"),
        "-n",
        f"--client={CLIENTS}",
        "--time=120",
        "--file=-",
        db.dsn,
    ]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, env=clean_environment(), stdin=subprocess.PIPE, stdout=quiet, stderr=quiet
    ) as load:
        try:
            assert load.stdin is not None
            load.stdin.write(script.encode())
            load.stdin.close()
            yield
        finally:
            load.kill()


def ordering(db: Database) -> AbstractContextManager[None]:
    """Four clients order for a hot tenant and twenty others, and roll a quarter of that back."""
    script = """\\set tenant random(1, 20)
        BEGIN;
        INSERT INTO orders VALUES (0), (:tenant);
        \\if random(1, 4) = 1
        ROLLBACK;
        \\else
        COMMIT;
        \\endif"""
    return running(db, script)


def orders(conn: Conn) -> int:
    return int(conn.one("SELECT count(*) FROM orders"))


def wait_for_orders(conn: Conn, more: int) -> None:
    enough = orders(conn) + more
    eventually(lambda: orders(conn) >= enough)


def assert_usage_equals_orders(conn: Conn) -> None:
    """By the view first, which reads the tables, and then by calls, which load them."""
    rows = conn.rows("SELECT tenant::text, count(*) FROM orders GROUP BY 1 ORDER BY 1")
    assert rows
    assert conn.rows("SELECT key, used FROM rate_limit.usage WHERE rule = 'n' ORDER BY 1") == rows
    for tenant, count in rows:
        assert conn.peek("r", {"tenant": tenant})["rules"][0]["remaining"] == LIMIT - count, tenant
