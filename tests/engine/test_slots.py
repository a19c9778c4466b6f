"""Concurrency limits, whose slots a reservation or a transaction holds."""

import random
import threading
from contextlib import suppress
from typing import Any

import psycopg
import pytest

from harness import FROZEN, Conn, Database, NewServer, eventually, in_parallel, raises
from harness.calls import define, left, pick
from harness.rules import Json, bucket, quota, rule
from harness.storage import STORAGES


def slots(limit: int, **more: Any) -> Json:
    return {"algorithm": "concurrency", "limit": limit, **more}


def reserve(conn: Conn, ttl: float = 60, cost: int = 1) -> Any:
    sql = "SELECT rl_reserve('r', '{}', %s, ttl => make_interval(secs => %s)) ->> 'reservation'"
    return conn.one(sql, cost, ttl)


def extend(conn: Conn, token: str, ttl: float) -> Any:
    return conn.one("SELECT rl_extend(%s, make_interval(secs => %s))", token, ttl)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_slot_is_free_once_settled_cancelled_or_expired(conn: Conn, storage: str) -> None:
    define(conn, slots(4), storage=storage)
    settled, cancelled, _ = reserve(conn, 100, cost=2), reserve(conn, 50), reserve(conn, 10)
    assert pick(conn.peek("r"), "allowed", "reason", "retry_after") == (False, "limit", 1)
    assert conn.peek("r", cost=5)["reason"] == "cost"
    conn.at(9.75)
    assert conn.peek("r")["retry_after"] == 0.25
    conn.at(10)
    assert left(conn) == 1
    for _ in range(2):
        conn.one("SELECT rl_settle(%s, cost => 700)", settled)
        assert left(conn) == 3
    conn.one("SELECT rl_cancel(%s)", cancelled)
    assert left(conn) == 4
    assert conn.rows("SELECT * FROM rate_limit.usage") == []


def test_settling_late_frees_nobody_elses_slot(conn: Conn) -> None:
    define(conn, slots(1))
    late = reserve(conn, 10)
    conn.at(10)
    assert reserve(conn)
    assert not extend(conn, late, 60)
    assert conn.one("SELECT rl_settle(%s) ->> 'status'", late) == "expired"
    conn.one("SELECT rl_refund('r', '{}')")
    assert left(conn) == 0


def test_extending_follows_the_transaction_and_takes_no_second_slot(
    db: Database, conn: Conn
) -> None:
    define(conn, slots(2))
    token, other = reserve(conn, 10), db.connect()
    with conn.transaction(force_rollback=True):
        assert extend(conn, token, 1000)
        assert left(other) == left(conn) == 1
    other.at(10)
    assert left(other) == 2
    conn.at(5)
    assert extend(conn, token, 100)
    assert left(other) == 1
    assert extend(conn, token, 2)
    assert left(other) == 2
    conn.one("SELECT rl_cancel(%s)", token)
    assert not extend(conn, token, 100)
    with raises("42704"):
        extend(conn, "0" * 64, 1)


@pytest.mark.parametrize("policy", [quota(100), bucket(100, refill_rate=0.000001)])
def test_an_extended_estimate_still_comes_back(conn: Conn, policy: Json) -> None:
    define(conn, policy)
    token = reserve(conn, 10, cost=60)
    for now in (8, 16, 24):
        conn.at(now)
        assert extend(conn, token, 10)
    conn.at(30)
    assert conn.one("SELECT rl_settle(%s, cost => 10) ->> 'status'", token) == "settled"
    assert left(conn) == 90


def test_a_freed_slot_is_anothers_only_after_the_commit(db: Database, conn: Conn) -> None:
    define(conn, slots(1))
    token, other = reserve(conn), db.connect()
    with conn.transaction(force_rollback=True):
        conn.one("SELECT rl_cancel(%s)", token)
        assert (left(conn), left(other)) == (1, 0)
    assert left(conn) == 0


def test_functions_that_cannot_give_a_slot_back_refuse(conn: Conn) -> None:
    conn.define("r", [rule(quota(5), name="total"), rule(slots(1))])
    for name in ("consume", "allow", "enforce", "charge", "wait", "enforce_request"):
        with raises("22023", 'rule "n"', "slot"):
            conn.one(f"SELECT rl_{name}('r', '{{}}')")
    assert conn.one("""SELECT rl_batch('[{"rule_set": "r"}]') -> 0 ->> 'code'""") == "22023"
    assert reserve(conn)
    assert not reserve(conn)
    assert [entry["used"] for entry in conn.peek("r")["rules"]] == [1, 1]
    with raises("22023", "counts"):
        define(conn, slots(1), counts="attempts")
    define(conn, slots(1), mode="shadow")
    assert conn.allow("r")


@pytest.mark.parametrize("rolls_back", [False, True])
def test_a_transaction_holds_slots_until_it_ends(
    db: Database, conn: Conn, rolls_back: bool
) -> None:
    define(conn, slots(3, held_by="transaction"), storage="logged", block_for=1)
    conn.execute("CREATE TABLE jobs ()")
    conn.execute("""CREATE TRIGGER guard AFTER INSERT ON jobs
                    FOR EACH ROW EXECUTE FUNCTION rl_guard('r')""")
    other = db.connect()
    with conn.transaction(force_rollback=rolls_back):
        conn.execute("INSERT INTO jobs DEFAULT VALUES")
        with conn.transaction(force_rollback=True):
            assert conn.allow("r", cost=2)
            assert left(other) == 0
        assert conn.allow("r")
        assert left(other) == 1
    assert left(other) == 3
    assert conn.one("SELECT count(*) FROM rate_limit.journal WHERE key = 'k'") == 0
    [explained] = conn.one("SELECT rl_explain('r', '{}')")
    assert (explained["storage"], explained["parameters"]["held_by"]) == ("memory", "transaction")


def test_slots_survive_a_crash_and_a_standby_has_its_own(new_server: NewServer) -> None:
    primary = new_server(FROZEN)
    db = primary.create_database()
    conn = db.connect()
    define(conn, slots(3))
    conn.define("held", [rule(slots(1, held_by="transaction"))])
    tokens = [reserve(conn, ttl) for ttl in (100, 10, 50)]
    extend(conn, tokens[1], 200)
    conn.one("SELECT rl_cancel(%s)", tokens[2])
    standby = primary.standby(FROZEN)
    reader, other = (standby.database(db.name).connect() for _ in range(2))
    with reader.transaction():
        assert reader.allow("held")
        assert not other.allow("held")
    assert other.allow("held")
    assert left(reader) == 1
    primary.kill()
    primary.start()
    conn = db.connect()
    assert left(conn) == 1
    conn.at(150)
    assert left(conn) == 2
    conn.one("SELECT rl_cancel(%s)", tokens[1])
    assert left(conn) == 3


def test_a_crowd_never_holds_too_many_and_loses_none(db: Database, conn: Conn) -> None:
    conn.define("r", [rule(quota(10**6), name="total"), rule(slots(5))])
    lock, holders, most, granted = threading.Lock(), set[int](), [0], [0]

    def work(number: int) -> None:
        client, chance = db.connect(), random.Random(number)
        for _ in range(12):
            with client.transaction(force_rollback=(undone := chance.random() < 0.2)):
                token = reserve(client, chance.choice([5, 60, 900]))
            if undone or not token:
                continue
            with lock:
                holders.add(number)
                most[0], granted[0] = max(most[0], len(holders)), granted[0] + 1
            for _ in range(2):
                with client.transaction(force_rollback=chance.random() < 0.5):
                    assert extend(client, token, chance.choice([5, 60, 900]))
            with lock:
                holders.remove(number)
            client.one("SELECT rl_settle(%s)", token)
        with suppress(psycopg.OperationalError), client.transaction():
            reserve(client)
            client.execute("SELECT pg_terminate_backend(pg_backend_pid())")

    in_parallel(50, work)
    assert 1 < most[0] <= 5
    eventually(lambda: [it["used"] for it in conn.peek("r")["rules"]] == [granted[0], 0])


def test_killed_holders_slots_come_free_at_their_own_times(db: Database, conn: Conn) -> None:
    define(conn, slots(5))
    ttls = [5, 60, 900, 30, 7]
    for number, ttl in enumerate(ttls):
        holder = db.connect()
        token = reserve(holder, 1 if number % 2 else ttl)
        assert number % 2 == 0 or extend(holder, token, ttl)
        with suppress(psycopg.OperationalError):
            holder.execute("SELECT pg_terminate_backend(pg_backend_pid())")
    for freed, ttl in enumerate(sorted(ttls)):
        conn.at(ttl - 0.001)
        assert left(conn) == freed
        conn.at(ttl)
        assert left(conn) == freed + 1
