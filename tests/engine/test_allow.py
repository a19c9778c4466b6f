"""rl_allow and rl_guard answer only yes or no, and otherwise do all that rl_consume does."""

import random

import pytest

from harness import Conn, Database, raises
from harness.calls import define, left
from harness.rules import COUNTING_ALGORITHMS, bucket, policies, rule
from harness.storage import STORAGES, wait_until_saved

OBSERVED = [
    "SELECT allowed, denied FROM rate_limit.stats WHERE rule_set = %s",
    "SELECT at, rule, key, allowed, remaining FROM rate_limit.events WHERE rule_set = %s",
    'SELECT key, "limit", used, reset_at FROM rate_limit.usage WHERE rule_set = %s ORDER BY key',
]


@pytest.mark.parametrize("counts", ["commits", "attempts"])
@pytest.mark.parametrize(("seed", "algorithm"), list(enumerate(COUNTING_ALGORITHMS)))
def test_answers_and_records_are_those_of_rl_consume(
    db: Database, conn: Conn, seed: int, algorithm: str, counts: str
) -> None:
    rng = random.Random(seed)
    storage = STORAGES[seed % len(STORAGES)]
    for name in ("short", "long"):
        policy = policies(5)[algorithm]
        conn.define(name, [rule(policy, key="{id}", counts=counts, storage=storage)])
    callers = [db.connect(autocommit=False) for _ in range(2)]
    now, answers = 0, set()
    for _ in range(150):
        caller, context = rng.choice(callers), {"id": rng.randrange(2)}
        now += rng.choice([0, 0, 1, 7])
        caller.at(now)
        caller.execute("SAVEPOINT call")
        cost = rng.choice([0, 0.5, 1, 1, 2, 6])
        allowed = caller.allow("short", context, cost)
        assert allowed == caller.consume("long", context, cost)["allowed"]
        answers.add(allowed)
        caller.execute(rng.choice(["RELEASE call", "ROLLBACK TO call", "COMMIT", "ROLLBACK"]))
    assert answers == {True, False}
    conn.at(now)
    for name in ("short", "long"):
        assert conn.allow(name, {"id": "so that some usage is live"})
    for query in OBSERVED:
        assert conn.rows(query, "short") == conn.rows(query, "long") != []


def test_a_quota_renews_and_follows_a_counter_that_is_ahead(db: Database, conn: Conn) -> None:
    day, ahead = 86_400, db.connect()
    define(conn, {"algorithm": "quota", "limit": 3, "period": "1 day"})
    assert [conn.allow("r") for _ in range(4)] == [True, True, True, False]
    conn.at(day)
    assert [conn.allow("r") for _ in range(2)] == [True, True]
    ahead.at(2 * day)
    assert ahead.allow("r")
    assert [conn.allow("r") for _ in range(3)] == [True, True, False]
    assert not ahead.allow("r")


def test_hours_that_overlap_are_counted_as_rl_consume_does(conn: Conn) -> None:
    hourly = {"algorithm": "quota", "limit": 2, "period": "1 hour", "anchor": "2040-01-01 00:30"}
    for name in ("short", "long"):
        conn.define(name, [rule({**hourly, "timezone": "Australia/Lord_Howe"})])
    for time in ("14:45", "15:05", "15:35", "15:36"):
        conn.execute(f"SET rate_limit.now = '2040-03-31 {time}Z'")
        assert conn.allow("short") == conn.consume("long")["allowed"]


@pytest.fixture
def warm(conn: Conn) -> Conn:
    """A connection whose next call could take the shortcut, and has 8 left."""
    define(conn, bucket(10, per=60), storage="logged")
    assert conn.allow("r")
    assert conn.allow("r")
    return conn


def test_a_charge_is_journaled_by_its_transaction(db: Database, warm: Conn) -> None:
    # The lock keeps the worker from folding the record away.
    db.connect().execute("BEGIN; LOCK rate_limit.logged_counters IN SHARE MODE")
    xid = warm.one("SELECT pg_current_xact_id()::xid::text WHERE rl_allow('r')")
    assert warm.one("SELECT count(*) FROM rate_limit.journal WHERE xmin::text = %s", xid) == 1


def test_a_block_from_another_connection_denies(db: Database, warm: Conn) -> None:
    db.connect().execute("SELECT rl_block('r', '{}', '1 min', 'n')")
    assert not warm.allow("r")
    warm.at(60)
    assert warm.allow("r")


@pytest.mark.parametrize("edit", ["TRUNCATE", "DELETE FROM"])
def test_an_edit_of_the_table_is_followed(warm: Conn, edit: str) -> None:
    with raises("55006"), warm.transaction():
        warm.execute(f"{edit} rate_limit.logged_counters; SELECT rl_allow('r')")
    assert left(warm) == 8
    wait_until_saved(warm)
    warm.execute(f"{edit} rate_limit.logged_counters")
    assert warm.allow("r", cost=10)


@pytest.mark.parametrize(("setting", "logged"), [("none", []), ("all", [(True,), (False,)])])
def test_events_follow_the_setting(warm: Conn, setting: str, logged: list[tuple[bool]]) -> None:
    warm.execute(f"SET rate_limit.log_events = '{setting}'")
    assert (warm.allow("r"), warm.allow("r", cost=8)) == (True, False)
    assert warm.rows("SELECT allowed FROM rate_limit.events") == logged


def test_a_guard_counts_its_denial_once(warm: Conn) -> None:
    warm.execute("""CREATE TABLE t (n int);
        CREATE TRIGGER g AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION rl_guard('r')""")
    with raises("PT429", '"remaining": 0'):
        warm.execute("INSERT INTO t SELECT generate_series(1, 9)")
    assert warm.rows("SELECT allowed, denied FROM rate_limit.stats") == [(10, 1)]
    assert warm.one("SELECT count(*) FROM rate_limit.events") == 1
    assert left(warm) == 8
