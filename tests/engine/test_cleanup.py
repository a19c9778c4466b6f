"""Expired and orphaned state goes away by itself, on the real clock, and live state never does."""

from itertools import count

import pytest

from harness import Conn, NewServer, eventually
from harness.calls import define, flood
from harness.rules import bucket, fixed, log, policies, quota, rule
from harness.storage import TABLES, stored, workers


def wait_for_cleanup(conn: Conn, table: str, rows: int) -> None:
    """Keeps a trickle of calls going, as the worker leaves an idle database."""
    conn.define("trickle", [rule(quota(10**9), storage=table)])
    # The row with an empty key marks a rule that rl_block has been used on.
    others = f"""SELECT count(*) FROM rate_limit.{table}_counters
                 WHERE rule_set <> 'trickle' AND key <> ''"""
    eventually(lambda: conn.allow("trickle") and conn.one(others) == rows)


@pytest.mark.parametrize("table", TABLES)
def test_cleanup_removes_the_expired_and_keeps_the_live(new_server: NewServer, table: str) -> None:
    db = new_server().create_database()
    conn = db.connect()
    lasting = {**policies(1, 36_000 * 86_400), "daily": log(1, "1 day")}
    brief = [fixed(1, 1), log(1, 1), bucket(1, per=1)]
    conn.define("lasting", [rule(p, name=name, storage=table) for name, p in lasting.items()])
    conn.define("brief", [rule(p, name=str(i), storage=table) for i, p in enumerate(brief)])
    conn.define("banned", [rule(fixed(1, 1), storage=table)])
    conn.execute("SELECT rl_block('banned', '{}', '1 day', 'n')")
    assert conn.allow("lasting") and conn.allow("brief")
    db.server.restart()

    wait_for_cleanup(db.connect(), table, len(lasting) + 1)
    db.server.restart()
    conn = db.connect()
    assert [entry["allowed"] for entry in conn.peek("lasting")["rules"]] == [False] * len(lasting)
    assert conn.consume("banned")["reason"] == "blocked"
    assert conn.allow("brief")


def test_cleanup_ignores_a_frozen_clock(conn: Conn) -> None:
    define(conn, fixed(1, 1), storage="logged")
    conn.consume("r")
    conn.define("dropped", [rule(quota(1))])
    conn.execute("SELECT rl_consume('dropped')")
    conn.execute("SELECT rl_drop('dropped')")
    conn.at(10**6)
    wait_for_cleanup(conn, "logged", 1)
    conn.at(0)
    assert not conn.allow("r")


def test_rows_of_a_dropped_rule_set_go_even_if_it_is_defined_again(live: Conn) -> None:
    define(live, quota(1), key="{id}")
    flood(live, "r", 0, 3000)
    live.one("SELECT rl_drop('r')")
    define(live, quota(1), key="{id}")
    assert flood(live, "r", 0, 10) == 10
    wait_for_cleanup(live, "logged", 10)
    assert flood(live, "r", 0, 10) == 0


def test_a_drop_that_has_not_committed_orphans_nothing(live: Conn) -> None:
    define(live, quota(1))
    live.define("brief", [rule(log(1, 0.2), storage="logged")])
    live.execute("SELECT rl_consume('r'), rl_consume('brief')")
    live.define("trickle", [rule(quota(10**9))])
    rows = "SELECT array_agg(rule_set ORDER BY rule_set) FROM rate_limit.logged_counters"
    with Conn.connect(live.info.dsn) as editor:
        editor.one("SELECT rl_drop('r')")
        eventually(lambda: live.allow("trickle") and live.one(rows) == ["r", "trickle"])
        editor.rollback()
    assert not live.allow("r")


def test_the_worker_comes_on_demand_and_leaves_when_idle(live: Conn) -> None:
    define(live, quota(5), counts="attempts")
    assert workers(live) == 0
    with live.transaction(force_rollback=True):
        live.consume("r")
    eventually(lambda: workers(live) == 1)
    eventually(lambda: workers(live) == 0)
    assert stored(live, "logged") == 1


def test_a_terminated_worker_is_replaced(live: Conn) -> None:
    define(live, quota(5), key="{id}", counts="attempts")
    live.execute("SET default_transaction_read_only = on")
    live.consume("r", {"id": 1})
    terminate = """SELECT pg_terminate_backend(pid, 20000) FROM pg_stat_activity
                   WHERE backend_type = 'rate_limit worker' AND datname = current_database()"""
    eventually(lambda: live.one(terminate))
    live.consume("r", {"id": 2})
    eventually(lambda: stored(live, "logged") == 2)


def test_storage_levels_off_under_one_off_keys(new_server: NewServer) -> None:
    keys = 100_000

    def reserved_after_wave(conn: Conn, wave: int) -> int:
        for first in range(wave * keys, (wave + 1) * keys, 10_000):
            assert flood(conn, "r", first, 10_000) == 10_000
        return int(conn.one("SELECT reserved_bytes FROM rate_limit.memory"))

    # How many of a wave's keys are live at once depends on the machine, unless none expires.
    lasting, conn = (new_server().create_database().connect() for _ in range(2))
    define(lasting, quota(1), key="{id}", storage="unlogged")
    one_wave = reserved_after_wave(lasting, 0)
    define(conn, fixed(1, 1), key="{id}")

    def has_ebbed() -> bool:
        conn.allow("r", {"id": "trickle"})
        counters = conn.one("SELECT counters FROM rate_limit.memory")
        return bool(max(counters, stored(conn, "unlogged")) < keys / 2)

    for wave in range(10):
        assert reserved_after_wave(conn, wave) <= 2 * one_wave
        eventually(has_ebbed)


def test_a_busy_key_is_not_read_again_each_time_that_it_has_expired(new_server: NewServer) -> None:
    conn = new_server().create_database().connect()
    define(conn, bucket(10, per=0.001), key="{id}")
    scans = "SELECT pg_stat_get_xact_numscans('rate_limit.unlogged_counters_pkey'::regclass)"

    busy, batch = -1, 1000
    new_keys, old_keys = count(0, batch), count(0, batch)

    def searches(first: int, keys: int) -> int:
        """Calls these keys, and counts those that were not in memory."""
        with conn.transaction():
            before = conn.one(scans)
            flood(conn, "r", first, keys)
            return int(conn.one(scans) - before)

    def every_partition_has_been_swept() -> bool:
        for _ in range(3):
            flood(conn, "r", next(new_keys), batch)
            assert searches(busy, 1) == 0
        # A batch has keys in every partition, and these have been called only once.
        return searches(next(old_keys), batch) == batch

    assert searches(busy, 1) == 1
    # Until its second call the key is like any other, and the worker may sweep it.
    eventually(lambda: searches(busy, 1) == 0)
    for _ in range(3):
        eventually(every_partition_has_been_swept)
    assert searches(busy, 1) == 0


def test_backends_that_take_turns_reuse_the_memory_of_expired_keys(new_server: NewServer) -> None:
    db = new_server().create_database()
    conns = [db.connect() for _ in range(8)]
    define(conns[0], bucket(10, per=0.001), key="{id}")
    for turn in range(2000):
        assert flood(conns[turn % 8], "r", turn * 50, 50) == 50
    # All 100,000 would take 40 MB. The area starts with one, and its next size is nine.
    assert conns[0].one("SELECT reserved_bytes FROM rate_limit.memory") <= 9 * 2**20
