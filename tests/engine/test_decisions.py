"""The deciding functions, and what a decision says."""

import json

import pytest

from harness import Conn, Database, raises
from harness.calls import define, left, pick, seconds, verdicts
from harness.rules import Json, bucket, fixed, log, quota, rule
from harness.storage import wait_until_saved

DECIDING = ["rl_consume", "rl_allow", "rl_enforce", "rl_peek", "rl_wait"]


def test_an_allowed_decision(solo: Conn) -> None:
    define(solo, fixed(5), key="acc:{id}")
    solo.at(1.25)
    solo.execute("SET TimeZone = 'Asia/Tokyo'; SET DateStyle = 'German'")
    decision = solo.consume("r", {"id": 7}, 2)
    state = {
        "allowed": True,
        "limit": 5,
        "remaining": 3,
        "reset_at": "2040-01-01T00:01:00+00:00",
        "available_at": "2040-01-01T00:00:01.25+00:00",
    }
    (entry,) = decision.pop("rules")
    assert decision == {**state, "failed_rule": None, "reason": None, "retry_after": 0}
    assert entry.items() >= {**state, "name": "n", "key": "acc:7", "cost": 2, "window": 60}.items()


def refills(decision: Json) -> list[float]:
    return [seconds(entry["refill_at"]) for entry in decision["rules"]]


def test_each_rule_says_when_it_refills_whether_or_not_it_is_charged(solo: Conn) -> None:
    rules = [
        rule(log(3, 30), name="log"),
        rule(bucket(10, refill_rate=0.1), name="bucket", cost=2),
        rule(log(1, 20), name="shadow", mode="shadow"),
        rule(log(2, 40), name="blocking", block_for=100),
    ]
    solo.define("r", rules)
    assert refills(solo.peek("r")) == [0, 0, 0, 0]
    assert refills(solo.consume("r")) == [30, 10, 20, 40]
    solo.at(15)
    assert refills(solo.peek("r")) == [30, 20, 20, 40]
    assert refills(solo.consume("r")) == [30, 20, 20, 40]
    solo.at(16)
    assert refills(solo.consume("r")) == [30, 20, 20, 116]


def test_a_peek_says_when_a_bucket_refills_after_an_open_settlement(db: Database) -> None:
    conn, other = db.connect(), db.connect()
    define(conn, bucket(100, refill_rate=1))
    token = conn.one("SELECT rl_reserve('r', '{}', 50) ->> 'reservation'")
    with conn.transaction():
        conn.one("SELECT rl_settle(%s, cost => 0)", token)
        other.consume("r", cost=40)
        conn.at(3)
        assert refills(conn.peek("r")) == [4]


def test_a_denial_names_the_first_rule_and_waits_for_all(solo: Conn) -> None:
    limits = {"roomy": fixed(9), "short": fixed(1, 5), "long": log(1, 30)}
    solo.define("r", [rule(policy, name=name) for name, policy in limits.items()])
    solo.consume("r")
    solo.at(3.75)
    decision = solo.consume("r")
    assert [pick(entry, "name", "allowed", "remaining") for entry in decision.pop("rules")] == [
        ("roomy", True, 8),
        ("short", False, 0),
        ("long", False, 0),
    ]
    assert decision == {
        "allowed": False,
        "failed_rule": "short",
        "reason": "limit",
        "limit": 1,
        "remaining": 0,
        "reset_at": "2040-01-01T00:00:05+00:00",
        "available_at": "2040-01-01T00:00:30+00:00",
        "retry_after": 26.25,
    }
    solo.at(decision["available_at"])
    assert solo.allow("r")


def test_one_rule_that_never_passes_makes_the_wait_endless(solo: Conn) -> None:
    solo.define("r", [rule(fixed(1)), rule(quota(1), name="trial")])
    solo.consume("r")
    decision = solo.consume("r")
    assert pick(decision, "failed_rule", "available_at", "retry_after") == ("n", None, None)
    assert decision["rules"][1]["reset_at"] is None


def test_an_allowance_reports_the_rule_with_the_fewest_calls_left(solo: Conn) -> None:
    solo.define("r", [rule(fixed(4), name="few"), rule(fixed(100, 10), name="many", cost=60)])
    assert pick(solo.consume("r"), "limit", "remaining") == (100, 40)


def test_with_no_applying_rule_there_is_no_limit(solo: Conn) -> None:
    define(solo, fixed(1), when="$.id != null")
    keys = ("allowed", "limit", "remaining", "reset_at", "retry_after", "rules")
    assert pick(solo.consume("r"), *keys) == (True, None, None, None, 0, [])


def test_the_window_of_a_bucket_is_its_time_to_refill(solo: Conn) -> None:
    define(solo, bucket(100, refill_rate=8))
    assert solo.consume("r")["rules"][0]["window"] == 12.5


def test_a_denial_charges_no_rule(solo: Conn) -> None:
    solo.define("r", [rule(fixed(10), name="org"), rule(fixed(5), name="user", key="{user}")])
    assert verdicts(solo, 8, {"user": "a"}) == [True] * 5 + [False] * 3
    assert verdicts(solo, 5, {"user": "b"}) == [True] * 5


def test_enforce_returns_the_decision_or_raises_it(solo: Conn) -> None:
    define(solo, fixed(1))
    assert pick(solo.one("SELECT rl_enforce('r')"), "allowed", "remaining") == (True, 0)
    with raises("PT429") as caught:
        solo.one("SELECT rl_enforce('r')")
    expected = solo.peek("r")
    del expected["rules"]
    assert caught.value.diag.message_primary == "rate limit exceeded"
    assert json.loads(caught.value.diag.message_detail or "") == expected


def test_plpgsql_catches_a_denial_by_its_code(solo: Conn) -> None:
    define(solo, fixed(1))
    with raises("P0001", "caught"):
        solo.execute("""DO $$ BEGIN PERFORM rl_enforce('r', cost => 2);
                        EXCEPTION WHEN SQLSTATE 'PT429' THEN RAISE 'caught'; END $$""")


def test_peeks_and_free_calls_change_nothing(solo: Conn) -> None:
    define(solo, fixed(5))
    solo.consume("r", cost=2)
    for _ in range(10):
        assert pick(solo.peek("r"), "allowed", "remaining") == (True, 3)
        assert pick(solo.consume("r", cost=0), "allowed", "remaining") == (True, 3)


def test_a_peek_stores_nothing_and_starts_no_block(conn: Conn) -> None:
    define(conn, fixed(1), key="{id}", storage="logged", block_for="1 hour")
    conn.peek("r", {"id": 1})
    conn.consume("r", {"id": 2})
    assert not conn.peek("r", {"id": 2})["allowed"]
    assert conn.rows("SELECT key, blocked_until FROM rate_limit.usage") == [("2", None)]
    wait_until_saved(conn)
    assert conn.rows("SELECT key FROM rate_limit.logged_counters") == [("2",)]


def test_a_denial_takes_no_transaction_id(solo: Conn) -> None:
    define(solo, quota(1))
    solo.consume("r")
    with solo.transaction():
        assert not solo.allow("r")
        assert solo.one("SELECT pg_current_xact_id_if_assigned()") is None


def test_each_evaluation_charges_even_where_the_plan_could_be_parallel(conn: Conn) -> None:
    define(conn, quota(5000))
    conn.execute("""CREATE TABLE t AS SELECT generate_series(1, 6000); ANALYZE t;
                    SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0;
                    SET min_parallel_table_scan_size = 0""")
    assert conn.one("SELECT count(*) FROM t WHERE rl_allow('r')") == 5000


@pytest.mark.parametrize("function", DECIDING)
def test_arguments_have_names_and_refuse_null(solo: Conn, function: str) -> None:
    define(solo, fixed(5), key="{id}")
    for arguments in ("NULL", "'r', NULL", """'r', '{"id": 1}', NULL"""):
        with raises("22004"):
            solo.one(f"SELECT {function}({arguments})")
    with raises("42704", "absent"):
        solo.one(f"SELECT {function}('absent')")
    solo.one(f"""SELECT {function}(cost => 2, context => '{{"id": 1}}', rule_set => 'r')""")
    assert left(solo, {"id": 1}) == (5 if function == "rl_peek" else 3)


def test_the_functions_work_from_any_schema_with_no_search_path(empty_db: Database) -> None:
    conn = empty_db.connect()
    conn.execute("""CREATE SCHEMA extensions; CREATE EXTENSION rate_limit SCHEMA extensions;
                    SET search_path = ''""")
    conn.one("SELECT extensions.rl_define('r', %s)", [rule(quota(1))])
    assert conn.one("SELECT extensions.rl_enforce('r')")["allowed"]
    with raises("PT429"):
        conn.one("SELECT extensions.rl_enforce('r')")
    conn.one("SELECT extensions.rl_reset('r', '{}', 'n')")
    assert conn.one("SELECT extensions.rl_allow('r')")
    assert conn.one("SELECT extensions.rl_export('r')")[0]["name"] == "n"
    conn.one("SELECT extensions.rl_drop('r')")
    relations = "SELECT count(*) FROM pg_class WHERE relnamespace::regnamespace::text = ANY(%s)"
    assert conn.one(relations, "{public,extensions}") == 0
