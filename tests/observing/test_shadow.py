"""Rules with `mode: shadow`."""

import random
from typing import Any

import pytest

from harness import Conn
from harness.rules import per_user, shared

POLICIES = [
    {"algorithm": "fixed_window", "limit": 5, "window": 10},
    {"algorithm": "sliding_window", "limit": 5, "window": 10},
    {"algorithm": "sliding_window_counter", "limit": 5, "window": 10, "slices": 2},
    {"algorithm": "token_bucket", "capacity": 5, "per": 10},
    {"algorithm": "leaky_bucket", "capacity": 5, "leak_rate": 0.5},
    {"algorithm": "shaping_leaky_bucket", "capacity": 5, "leak_rate": 0.5},
    {"algorithm": "gcra", "burst": 5, "interval": 2},
    {"algorithm": "quota", "limit": 40},
]


@pytest.mark.parametrize("extra", [{}, {"block_for": 7}], ids=["plain", "block_for"])
@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: policy["algorithm"])
def test_a_shadow_rule_predicts_exactly_what_enforcing_it_denies(
    conn: Conn, policy: dict[str, Any], extra: dict[str, Any]
):
    for mode in ("shadow", "enforce"):
        conn.define(mode, [per_user(0, policy=policy, mode=mode, **extra)])
    chance, now, denials = random.Random(6), 0.0, 0
    for _ in range(150):
        now += chance.choice([0, 0, 0.25, 1, 3])
        conn.at(now)
        call = {"id": chance.randrange(2)}, chance.choice([0, 1, 1, 2, 3, 6])
        with conn.transaction(force_rollback=chance.random() < 0.2):
            predicted, enforced = conn.consume("shadow", *call), conn.consume("enforce", *call)
        assert (predicted["allowed"], predicted["retry_after"]) == (True, 0)
        assert predicted["rules"] == [{**enforced["rules"][0], "mode": "shadow"}]
        denials += not enforced["allowed"]

    assert 10 < denials < 140
    stats = "SELECT allowed, denied, shadow_denied FROM rate_limit.stats ORDER BY rule_set"
    assert conn.rows(stats) == [(150 - denials, denials, 0), (150 - denials, 0, denials)]
    events = "SELECT at, key, remaining FROM rate_limit.events WHERE shadow = %s ORDER BY id"
    assert conn.rows(events, True) == conn.rows(events, False) != []


def test_a_shadow_rule_never_speaks_for_the_decision(conn: Conn):
    conn.define("api", [per_user(0, mode="shadow"), shared(10)])
    decision = conn.one("SELECT rl_enforce('api', %s)", {"id": 1})
    assert (decision["failed_rule"], decision["limit"], decision["remaining"]) == (None, 10, 9)
    headers = conn.one("SELECT rl_headers(%s)", decision)
    assert "Retry-After" not in headers
    assert "user" not in headers["RateLimit"] + headers["RateLimit-Policy"]


def test_a_call_that_another_rule_denies_does_not_charge_the_shadow_rule(conn: Conn):
    conn.define("api", [per_user(10, mode="shadow"), shared(2)])
    assert [conn.allow("api", {"id": 1}) for _ in range(4)] == [True, True, False, False]
    assert conn.one("SELECT used FROM rate_limit.usage WHERE rule = 'user'") == 2


def test_enforcing_a_shadow_rule_keeps_its_usage(conn: Conn):
    conn.define("api", [shared(2, mode="shadow")])
    assert all(conn.allow("api") for _ in range(3))
    conn.execute("UPDATE rate_limit.rules SET mode = 'enforce'")
    assert conn.consume("api")["failed_rule"] == "global"
