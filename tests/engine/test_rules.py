"""What the fields of a rule mean."""

from typing import Any

import pytest

from harness import Conn, raises
from harness.calls import define, left, names, pick, verdicts
from harness.rules import COUNTING_ALGORITHMS, bucket, fixed, log, policies, quota, rule


def test_a_layered_api(solo: Conn) -> None:
    by_ip = rule(fixed(500, "5s"), name="ip", key="ip:{ip|ip}")
    solo.define("public", [rule(fixed(1000, 1), name="global", key="global"), by_ip])
    plans = [{"when": '$.user.plan == "pro"', **log(1000, "1 minute")}, log(100, "1 minute")]
    prices = [{"when": '$.path like_regex "export"', "cost": 10}, {"cost": 1}]
    costly = rule(bucket(100, refill_rate=5), name="costly", key="acc:{user.id}", cost=prices)
    solo.define(
        "api", [{"include": "public"}, rule(plans, name="plan", key="acc:{user.id}"), costly]
    )
    context = {"ip": "192.0.2.1", "user": {"id": 7, "plan": "pro"}, "path": "/export"}
    entries = solo.consume("api", context)["rules"]
    assert [pick(entry, "name", "key", "remaining") for entry in entries] == [
        ("global", "global", 999),
        ("ip", "ip:192.0.2.1", 499),
        ("plan", "acc:7", 999),
        ("costly", "acc:7", 90),
    ]
    entries = solo.consume("api", {"ip": "192.0.2.1", "user": {"id": 8}, "path": "/"})["rules"]
    assert [entry["remaining"] for entry in entries] == [998, 498, 99, 99]


def test_an_include_stands_in_place_and_shares_counters(solo: Conn) -> None:
    solo.define("base", [rule(fixed(2), name="shared")])
    solo.define("middle", [{"include": "base"}])
    solo.define("r", [rule(fixed(9), name="a"), {"include": "middle"}, rule(fixed(9), name="z")])
    assert names(solo.consume("r")) == ["a", "shared", "z"]
    assert solo.allow("base")
    assert solo.consume("r")["failed_rule"] == "shared"
    solo.define("base", [rule(fixed(3), name="shared")])
    assert verdicts(solo, 2) == [True, False]


def test_rule_sets_and_rules_have_their_own_counters(solo: Conn) -> None:
    solo.define("r", [rule(fixed(1), name="a"), rule(fixed(1), name="b")])
    solo.define("other", [rule(fixed(1), name="a")])
    assert [solo.allow("r"), solo.allow("other"), solo.allow("r")] == [True, True, False]


@pytest.mark.parametrize(
    ("when", "context", "applies"),
    [
        ('$.plan == "pro"', {"plan": "pro"}, True),
        ('$.plan == "pro"', {"plan": "free"}, False),
        ('$.plan == "pro"', {}, False),
        ('$.plan != "pro"', {}, True),
        ('!($.plan == "pro")', {}, True),
        ("$.user.id != null", {"user": {"id": 0}}, True),
        ("$.user.id != null", {"user": {"id": None}}, False),
        ("$.user.id != null", {}, False),
        ('$.roles == "admin"', {"roles": ["user", "admin"]}, True),
        ('$.n > 1 && $.path starts with "/a"', {"n": 2, "path": "/ab"}, True),
        ("exists($.token)", {"token": "x"}, True),
        ("$.flag", {"flag": False}, False),
    ],
)
def test_when(solo: Conn, when: str, context: Any, applies: bool) -> None:
    define(solo, fixed(1), when=when)
    assert names(solo.consume("r", context)) == (["n"] if applies else [])


def test_a_rule_that_does_not_apply_needs_no_key(solo: Conn) -> None:
    define(solo, fixed("$.limit"), key="{id}", cost="$.cost", when="$.id != null")
    assert solo.allow("r")


def test_the_first_matching_case_wins_and_cases_share_usage(solo: Conn) -> None:
    define(solo, [{"when": "$.tier >= 2", **fixed(20)}, {"when": "$.tier >= 1", **fixed(10)}])
    assert pick(solo.consume("r", {"tier": 1}, 8), "limit", "remaining") == (10, 2)
    assert pick(solo.consume("r", {"tier": 2}), "limit", "remaining") == (20, 11)


@pytest.mark.parametrize(
    ("cost", "context", "charged"),
    [
        (3, {}, 3),
        (0, {}, 0),
        ("$.tokens", {"tokens": 2.5}, 2.5),
        ("$.tokens", {"tokens": "50"}, 50),
        ("$.tokens * 2", {"tokens": 4}, 8),
        ("$.items.size()", {"items": [1, 2, 3]}, 3),
        ([{"when": "$.n > 1", "cost": "$.n"}, {"cost": 1}], {"n": 4}, 4),
        ([{"when": "$.n > 1", "cost": "$.n"}, {"cost": 1}], {}, 1),
    ],
)
def test_the_cost_of_a_rule_replaces_the_calls(
    solo: Conn, cost: Any, context: Any, charged: float
) -> None:
    solo.define("r", [rule(quota(100), cost=cost), rule(quota(100), name="plain")])
    entries = solo.consume("r", context, 7)["rules"]
    assert [pick(entry, "cost", "remaining") for entry in entries] == [
        (charged, 100 - charged),
        (7, 93),
    ]


@pytest.mark.parametrize("algorithm", policies(1))
def test_every_parameter_can_come_from_the_context(solo: Conn, algorithm: str) -> None:
    policy = policies(4)[algorithm]
    context = {name: str(value) for name, value in policy.items()}
    define(solo, {**{name: f"$.{name}" for name in policy}, "algorithm": algorithm})
    solo.define("literal", [rule(policy)])
    for at in (0, 0, 0, 20, 61):
        solo.at(at)
        assert solo.consume("r", context, 2) == solo.consume("literal", cost=2)


@pytest.mark.parametrize(
    ("duration", "length"),
    [
        (0.5, 0.5),
        ("90", 90),
        ("500ms", 0.5),
        ("5s", 5),
        ("15 min", 900),
        ("15m", 900),
        ("PT1H", 3600),
        ("1 hour 30 minutes", 5400),
        ("01:30:00", 5400),
        ("1.5 days", 129_600),
        ("2 weeks", 1_209_600),
    ],
)
def test_durations(solo: Conn, duration: Any, length: float) -> None:
    solo.define("r", [rule(fixed(1, duration)), rule(fixed(1, "$.window"), name="path")])
    entries = solo.consume("r", {"window": duration})["rules"]
    assert [entry["window"] for entry in entries] == [length, length]


@pytest.mark.parametrize(
    "policy",
    [
        {"algorithm": "token-bucket", "capacity": 2, "refillRate": 1},
        {"Algorithm": "TokenBucket", "CAPACITY": 2, "refill-rate": 1},
        {"algorithm": "TOKEN_BUCKET", "capacity": 2, "Refill Rate": 1},
        {"algorithm": "sliding_log", "limit": 2, "window": 2},
    ],
)
def test_names_are_read_in_any_case_and_with_any_separator(solo: Conn, policy: Any) -> None:
    fields = {"Name": "n", "KEY": "k", "Policy": policy, "blockFor": 100, "counts": "Attempts"}
    solo.define("r", [{**fields, "Storage": "MEMORY", "mode": "Enforce"}])
    assert pick(solo.consume("r", cost=2)["rules"][0], "limit", "window") == (2, 2)
    assert solo.consume("r")["retry_after"] == 100


def test_a_shadow_rule_counts_as_if_enforced_and_never_denies(solo: Conn) -> None:
    solo.define("r", [rule(fixed(2), name="trial", mode="shadow"), rule(fixed(10))])
    decisions = [solo.consume("r") for _ in range(3)]
    assert [pick(decision, "allowed", "failed_rule", "remaining") for decision in decisions] == [
        (True, None, 9),
        (True, None, 8),
        (True, None, 7),
    ]
    assert [decision["rules"][0]["allowed"] for decision in decisions] == [True, True, False]
    solo.define("r", [rule(fixed(3), name="trial")])
    assert verdicts(solo, 2) == [True, False]


def test_a_rule_that_is_off_is_not_evaluated(solo: Conn) -> None:
    define(solo, fixed(1), key="{id}", mode="off")
    assert verdicts(solo, 2) == [True, True]
    assert solo.consume("r", {"id": 1})["rules"] == []
    define(solo, fixed(1), key="{id}")
    assert left(solo, {"id": 1}) == 1


@pytest.mark.parametrize("algorithm", COUNTING_ALGORITHMS)
def test_another_limit_keeps_what_was_used(solo: Conn, algorithm: str) -> None:
    define(solo, policies(10)[algorithm])
    solo.consume("r", cost=8)
    define(solo, policies(20)[algorithm], cost=2)
    assert left(solo) == 12
    define(solo, policies(5)[algorithm])
    assert pick(solo.consume("r"), "allowed", "remaining") == (False, 0)


def test_a_bucket_drains_at_the_rate_of_its_latest_call(solo: Conn) -> None:
    define(solo, bucket(100, refill_rate="$.rate"))
    solo.consume("r", {"rate": 1}, 100)
    solo.at(10)
    assert solo.consume("r", {"rate": 5})["remaining"] == 9
    solo.at(12)
    assert left(solo, {"rate": 5}) == 19


@pytest.mark.parametrize("policy", [log(1), fixed(1, 30)])
def test_another_algorithm_or_window_has_its_own_counter(solo: Conn, policy: Any) -> None:
    define(solo, fixed(1))
    solo.consume("r")
    define(solo, policy)
    assert verdicts(solo, 2) == [True, False]
    define(solo, fixed(1))
    assert not solo.allow("r")


def test_a_rule_never_runs_sql(solo: Conn) -> None:
    text = "'); SELECT pg_terminate_backend(pg_backend_pid()); --"
    solo.define(text, [rule(fixed(1), name=text, key=text + "{id}")])
    assert pick(solo.consume(text, {"id": 1})["rules"][0], "name", "key") == (text, text + "1")
    with raises("22023", "when"):
        define(solo, fixed(1), when="(SELECT true)")
