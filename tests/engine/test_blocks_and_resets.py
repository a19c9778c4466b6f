"""`block_for`, rl_block and rl_reset."""

import pytest

from harness import Conn, Database, raises
from harness.calls import define, left, pick, verdicts
from harness.rules import ALGORITHMS, Json, fixed, log, policies, quota, rule


def test_a_block_starts_at_the_first_denial_and_is_not_extended(solo: Conn) -> None:
    define(solo, fixed(1, 10), block_for="1 min")
    solo.consume("r")
    solo.at(5)
    assert pick(solo.consume("r"), "reason", "retry_after") == ("limit", 60)
    for at in (6, 30, 64):
        solo.at(at)
        keys = ("allowed", "reason", "remaining", "retry_after")
        assert pick(solo.consume("r"), *keys) == (False, "blocked", 0, 65 - at)
        assert not solo.allow("r", cost=0)
    solo.at(65)
    assert solo.allow("r")


def test_the_end_of_a_block_clears_no_usage(solo: Conn) -> None:
    define(solo, log(1, 100), block_for=10)
    assert [solo.consume("r")["retry_after"] for _ in range(3)] == [0, 100, 100]
    solo.at(10)
    assert solo.consume("r")["reason"] == "limit"


def test_a_block_survives_the_error_that_reports_it(solo: Conn) -> None:
    define(solo, fixed(1, 10), block_for="$.lockout", counts="commits")
    solo.consume("r", {"lockout": "1 hour"})
    with raises("PT429"):
        solo.one("SELECT rl_enforce('r', %s)", {"lockout": "1 hour"})
    solo.at(3599)
    assert pick(solo.consume("r", {"lockout": 1}), "reason", "retry_after") == ("blocked", 1)


def test_only_a_denial_for_the_rules_own_limit_blocks(solo: Conn) -> None:
    solo.define("r", [rule(fixed(1, 10), name="plain", cost=1), rule(fixed(5), block_for=600)])
    assert solo.consume("r", cost=6)["reason"] == "cost"
    assert verdicts(solo, 2) == [True, False]
    solo.at(10)
    assert solo.allow("r")


def test_a_block_covers_every_case_of_one_key(solo: Conn) -> None:
    cases = [
        {"when": '$.plan == "staff"', "algorithm": "unlimited"},
        {"when": '$.plan == "pro"', **log(100, 5)},
        fixed(1),
    ]
    define(solo, cases, key="{id}", block_for=600)
    assert verdicts(solo, 2, {"id": 1}) == [True, False]
    for plan in ("staff", "pro"):
        assert solo.consume("r", {"id": 1, "plan": plan})["reason"] == "blocked"
    assert solo.allow("r", {"id": 2})


def test_only_a_reset_ends_a_block_early(solo: Conn) -> None:
    define(solo, fixed(1, 10), block_for=600)
    assert verdicts(solo, 2) == [True, False]
    solo.at(100)
    define(solo, fixed(5, 10))
    assert pick(solo.consume("r"), "reason", "retry_after") == ("blocked", 500)
    solo.one("SELECT rl_block('r', '{}', '1 s', 'n')")
    assert solo.consume("r")["retry_after"] == 500
    solo.one("SELECT rl_reset('r', '{}', 'n')")
    assert solo.allow("r")


def test_a_blocked_shadow_rule_denies_nothing(solo: Conn) -> None:
    define(solo, fixed(1, 10), block_for=600, mode="shadow")
    assert verdicts(solo, 2) == [True, True]
    solo.at(10)
    decision = solo.consume("r")
    assert (decision["allowed"], decision["rules"][0]["allowed"]) == (True, False)


def test_block_by_hand_outlives_a_rollback(solo: Conn) -> None:
    solo.define("r", [rule(fixed(5), key="{id}"), rule(fixed(5), name="ip", key="{ip}")])
    sql = "SELECT rl_block(rule_set => 'r', context => %s, duration => '1 hour', rule => 'n')"
    with solo.transaction(force_rollback=True):
        solo.one(sql, {"id": 1})
    denied = solo.consume("r", {"id": 1, "ip": "a"})
    assert pick(denied, "failed_rule", "reason", "retry_after") == ("n", "blocked", 3600)
    assert solo.allow("r", {"id": 2, "ip": "a"})
    solo.at(3600)
    assert solo.allow("r", {"id": 1, "ip": "a"})


def test_block_and_reset_refuse_bad_arguments(solo: Conn) -> None:
    define(solo, fixed(5), key="{id}")
    for call in ("rl_block('r', %s, '1 min', %s)", "rl_reset('r', %s, %s)"):
        with raises("42704", "absent"):
            solo.one(f"SELECT {call}", {"id": 1}, "absent")
        with raises("22023", "id"):
            solo.one(f"SELECT {call}", {}, "n")
    with raises("22023", "context"):
        solo.one("SELECT rl_reset('r', '{}')")
    for duration in ("0", "-1 min"):
        with raises("22023", "duration"):
            solo.one("SELECT rl_block('r', %s, %s::interval, 'n')", {"id": 1}, duration)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_reset_clears_usage_and_the_block_of_one_key(solo: Conn, algorithm: str) -> None:
    define(solo, policies(2)[algorithm], key="{id}", block_for=600)
    for id in (1, 2):
        assert verdicts(solo, 3, {"id": id}) == [True, True, False]
    solo.one("SELECT rl_reset('r', %s)", {"id": 1})
    assert verdicts(solo, 3, {"id": 1}) == [True, True, False]
    assert solo.consume("r", {"id": 2})["reason"] == "blocked"


@pytest.mark.parametrize(
    ("context", "name", "cleared"),
    [
        ({"user": 1}, None, ["user"]),
        ({"user": 1, "ip": 1}, None, ["user", "pair"]),
        ({"user": 1, "ip": 1}, "pair", ["pair"]),
        ({}, "global", ["global"]),
    ],
)
def test_which_rules_a_reset_clears(
    solo: Conn, context: Json, name: str | None, cleared: list[str]
) -> None:
    keys = {"global": "all", "user": "{user}", "pair": "{user}:{ip}"}
    solo.define("base", [rule(quota(1), name="included", key="{user}")])
    own = [rule(quota(1), name=name, key=key) for name, key in keys.items()]
    solo.define("r", [{"include": "base"}, *own])
    solo.consume("r", {"user": 1, "ip": 1})
    solo.one("SELECT rl_reset(rule_set => 'r', context => %s, rule => %s)", context, name)
    entries = solo.peek("r", {"user": 1, "ip": 1})["rules"]
    assert [entry["name"] for entry in entries if entry["allowed"]] == cleared


def test_a_reset_needs_only_the_key_and_clears_every_case(solo: Conn) -> None:
    cases = [{"when": '$.plan == "pro"', **log(1)}, {"when": '$.plan == "free"', **fixed(1)}]
    define(solo, cases, key="{id}", when="$.plan != null", cost="$.cost")
    contexts = [{"id": 1, "cost": 1, "plan": plan} for plan in ("pro", "free")]
    assert [solo.consume("r", context)["remaining"] for context in contexts] == [0, 0]
    solo.one("SELECT rl_reset('r', %s)", {"id": 1})
    assert [left(solo, context) for context in contexts] == [1, 1]


def test_a_reset_of_commits_is_seen_by_others_once_committed(db: Database, conn: Conn) -> None:
    define(conn, quota(5), key="{id}")
    other, key = db.connect(), {"id": 1}
    conn.consume("r", key, 5)
    for commit in (False, True):
        with conn.transaction(force_rollback=not commit):
            conn.one("SELECT rl_reset('r', %s)", key)
            assert (left(conn, key), left(other, key)) == (5, 0)
            assert conn.allow("r", key)
        assert left(other, key) == (4 if commit else 0)


def test_a_reset_of_attempts_is_final_at_once(db: Database, conn: Conn) -> None:
    define(conn, quota(5), key="{id}", counts="attempts")
    conn.consume("r", {"id": 1}, 5)
    with conn.transaction(force_rollback=True):
        conn.one("SELECT rl_reset('r', %s)", {"id": 1})
        assert left(db.connect(), {"id": 1}) == 5
    assert left(conn, {"id": 1}) == 5
