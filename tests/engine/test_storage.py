"""What each storage keeps through restarts, crashes and failover, and which one is the default."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import psycopg
import pytest

from harness import FROZEN, Conn, Database, NewServer, eventually, in_parallel, raises
from harness.calls import define, left, pick, verdicts
from harness.rules import Json, bucket, fixed, log, policies, quota, rule
from harness.storage import STORAGES, TABLES, stored


def define_each_storage(conn: Conn, **fields: Any) -> None:
    for storage in STORAGES:
        conn.define(storage, [rule(quota(5), storage=storage, **fields)])


def charge_each_storage(conn: Conn) -> None:
    conn.one("SELECT rl_consume('unlogged'), rl_consume('logged'), rl_consume('memory')")


def survivors(db: Database) -> list[str]:
    conn = db.connect()
    return [storage for storage in STORAGES if left(conn, rule_set=storage) == 4]


@pytest.mark.parametrize(
    ("counts", "transaction"),
    [("commits", "READ WRITE"), ("commits", "READ ONLY"), ("attempts", "READ WRITE")],
)
def test_a_fast_restart_straight_after_a_call(
    new_server: NewServer, counts: str, transaction: str
) -> None:
    db = new_server(FROZEN).create_database()
    conn = db.connect()
    define_each_storage(conn, counts=counts)
    conn.execute(f"BEGIN {transaction}")
    charge_each_storage(conn)
    conn.execute("COMMIT" if counts == "commits" else "ROLLBACK")
    db.server.restart("fast")
    assert survivors(db) == TABLES


def test_a_restart_keeps_the_state_of_every_algorithm_and_blocks(new_server: NewServer) -> None:
    db = new_server(FROZEN).create_database()
    conn = db.connect()
    rules = [
        rule(policy, name=f"{storage} {name}", key="{id}", storage=storage)
        for name, policy in policies(100, 100).items()
        for storage in TABLES
    ]
    conn.define("r", rules)
    for at in (0, 7.5, 99, 101.25):
        conn.at(at)
        assert conn.consume("r", {"id": 1}, "12.345678")["allowed"]
    before = conn.peek("r", {"id": 1}, 70)
    conn.execute("BEGIN; SELECT rl_consume('r', '{\"id\": 3}')")
    db.connect().one("SELECT rl_block('r', %s, '1 hour', 'unlogged quota')", {"id": 2})
    db.server.restart("fast")
    conn = db.connect()
    conn.at(101.25)
    assert conn.peek("r", {"id": 1}, 70) == before
    assert conn.peek("r", {"id": 2})["reason"] == "blocked"
    assert left(conn, {"id": 3}) == 100


def test_a_fast_restart_under_load_loses_no_answered_call(new_server: NewServer) -> None:
    db = new_server(FROZEN).create_database()
    define(db.connect(), quota(10**9), counts="attempts")
    clients = [db.connect() for _ in range(5)]

    def work(i: int) -> int:
        answered = 0
        if i == 0:
            eventually(lambda: left(clients[0]) < 10**9 - 500)
            db.server.stop("fast")
        with suppress(psycopg.OperationalError):
            while i:
                answered += clients[i].allow("r")
        return answered

    answered = sum(in_parallel(5, work))
    db.server.start()
    # Each client may have been cut off between its last charge and the answer.
    assert 0 <= 10**9 - left(db.connect()) - answered <= 4


def test_an_immediate_stop_keeps_only_logged(new_server: NewServer) -> None:
    db = new_server(FROZEN).create_database()
    conn = db.connect()
    define_each_storage(conn)
    charge_each_storage(conn)
    db.server.restart("immediate")
    assert survivors(db) == ["logged"]


def test_what_no_transaction_carried_soon_survives_a_crash(new_server: NewServer) -> None:
    db = new_server(FROZEN).create_database()
    conn = db.connect()
    conn.define("login", [rule(log(1, "1 hour"), block_for="1 day")])
    define(conn, quota(5))
    conn.execute("BEGIN READ ONLY; SELECT rl_consume('r'); COMMIT")
    with raises("PT429"):
        conn.execute("SELECT rl_enforce('login'), rl_enforce('login')")
    saved = """SELECT bool_or(rule_set = 'r')
                      AND bool_or(rule_set = 'login' AND expires_at >= '2040-01-02Z')
               FROM rate_limit.logged_counters"""
    eventually(lambda: conn.one(saved))
    conn.execute("CHECKPOINT")
    db.server.restart("immediate")
    conn = db.connect()
    assert left(conn) == 4
    assert pick(conn.consume("login"), "reason", "retry_after") == ("blocked", 86_400)


def test_a_standby_and_its_promotion(new_server: NewServer) -> None:
    db = new_server(FROZEN).create_database()
    conn = db.connect()
    define_each_storage(conn)
    standby = db.server.standby()
    replica = standby.database(db.name).connect()
    assert left(replica, rule_set="logged") == 5
    charge_each_storage(conn)
    standby.catch_up(db.server)

    assert left(replica, rule_set="logged") == 4
    for call in ("rl_peek('unlogged')", "rl_consume('unlogged')", "rl_allow('logged')"):
        with raises("25006"):
            replica.one(f"SELECT {call}")
    assert [replica.allow("memory", cost=3), replica.allow("memory", cost=3)] == [True, False]
    assert left(conn, rule_set="memory") == 4

    conn.define("logged", [rule(quota(10), storage="logged")])
    conn.consume("logged")
    standby.catch_up(db.server)
    assert left(replica, rule_set="logged") == 8

    conn.consume("logged")
    standby.catch_up(db.server)
    db.server.stop("immediate")
    standby.promote()
    assert [replica.consume(storage)["remaining"] for storage in TABLES] == [4, 6]
    standby.restart("fast")
    replica = standby.database(db.name).connect()
    assert [left(replica, rule_set=storage) for storage in TABLES] == [4, 6]


def test_memory_rules_block_and_roll_back_on_a_standby(new_server: NewServer) -> None:
    db = new_server(FROZEN).create_database()
    define(db.connect(), fixed(2), storage="memory", counts="commits", block_for=600)
    replica = db.server.standby().database(db.name).connect()
    with replica.transaction(force_rollback=True):
        assert replica.allow("r", cost=2)
    assert verdicts(replica, 3) == [True, True, False]
    assert replica.consume("r")["reason"] == "blocked"


#: Fields of a rule, and the table that it uses by default.
DEFAULTS: list[tuple[Json, str]] = [
    ({"policy": fixed(5, "10 min")}, "unlogged"),
    ({"policy": fixed(5, 601)}, "logged"),
    ({"policy": log(5, "1 hour")}, "logged"),
    ({"policy": bucket(600, refill_rate=1)}, "unlogged"),
    ({"policy": bucket(601, refill_rate=1)}, "logged"),
    ({"policy": {"algorithm": "gcra", "burst": 11, "interval": 60}}, "logged"),
    ({"policy": {"algorithm": "sliding_window_counter", "limit": 5, "window": 400}}, "logged"),
    ({"policy": {"algorithm": "shaping_leaky_bucket", "leak_rate": 1}}, "logged"),
    ({"policy": quota(5)}, "logged"),
    ({"policy": fixed("$.n", 1)}, "unlogged"),
    ({"policy": fixed(5, "$.n")}, "logged"),
    ({"policy": bucket("$.n", refill_rate=1)}, "logged"),
    ({"policy": [{"when": "$.n == 1", **fixed(5, 1)}, fixed(5, "1 day")]}, "logged"),
    ({"policy": fixed(5, 1), "block_for": 60}, "unlogged"),
    ({"policy": fixed(5, 1), "block_for": "1 hour"}, "logged"),
    ({"policy": fixed(5, 1), "block_for": "$.n"}, "logged"),
]


def test_the_default_is_logged_unless_the_rule_forgets_in_ten_minutes(conn: Conn) -> None:
    conn.define("r", [{"name": str(i), "key": "k", **row[0]} for i, row in enumerate(DEFAULTS)])
    conn.consume("r", {"n": 1})
    eventually(lambda: stored(conn, "logged") + stored(conn, "unlogged") == len(DEFAULTS))
    logged = {int(name) for (name,) in conn.rows("SELECT rule FROM rate_limit.logged_counters")}
    for i, (fields, table) in enumerate(DEFAULTS):
        assert (i in logged) == (table == "logged"), fields


def test_an_edit_moves_the_default_to_logged_and_never_back(new_server: NewServer) -> None:
    db = new_server(FROZEN).create_database()
    conn = db.connect()
    for rate, remaining in ((1, 90), (0.01, 80), (1, 70)):
        define(conn, bucket(100, refill_rate=rate))
        assert conn.consume("r", cost=10)["remaining"] == remaining
    db.server.restart("immediate")
    assert left(db.connect()) == 70


@pytest.mark.parametrize("storage", TABLES)
def test_a_load_that_waited_for_a_truncation_makes_no_second_entry(
    db: Database, conn: Conn, storage: str
) -> None:
    define(conn, quota(1), key="{id}", storage=storage)
    slow, quick = db.connect(), db.connect()
    assert slow.allow("r", {"id": 1})
    conn.execute(f"BEGIN; TRUNCATE rate_limit.{storage}_counters")
    pid = slow.info.backend_pid
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(slow.allow, "r", {"id": 2})
        eventually(lambda: quick.one("SELECT pg_blocking_pids(%s) <> '{}'", pid))
        os.kill(pid, signal.SIGSTOP)
        try:
            conn.execute("COMMIT")
            assert quick.allow("r", {"id": 2})
        finally:
            os.kill(pid, signal.SIGCONT)
        assert not waiting.result()
