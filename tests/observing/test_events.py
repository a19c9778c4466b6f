"""How rate_limit.events shares and keeps its rows."""

import hashlib
from datetime import timedelta

import pytest

from harness import T0, Conn, Database, NewServer, in_parallel
from harness.rules import per_minute, per_user, shared

FLOOD = "SELECT count(rl_allow(%s, jsonb_build_object('id', n))) FROM generate_series(1, 3000) n"


@pytest.mark.parametrize("function", ["allow", "consume"])
def test_repeated_denials_share_a_row(conn: Conn, function: str):
    conn.define("api", [per_user(2)])
    for second, (user, cost) in enumerate([(1, 2), (1, 1), (2, 3), (1, 1), (1, 2)]):
        conn.at(second)
        getattr(conn, function)("api", {"id": user}, cost)
    first = conn.rows("SELECT first_at FROM rate_limit.events ORDER BY id")
    assert first == [(T0 + timedelta(seconds=2),), (T0 + timedelta(seconds=1),)]
    assert conn.rows("SELECT key, reason, cost, count, at FROM rate_limit.events ORDER BY id") == [
        ("user:2", "cost", 3, 1, T0 + timedelta(seconds=2)),
        ("user:1", "limit", 2, 3, T0 + timedelta(seconds=4)),
    ]


def test_concurrent_denials_are_all_counted(db: Database, conn: Conn):
    conn.define("api", [per_user(0)])
    sql = (
        "SELECT count(rl_allow('api', jsonb_build_object('id', mod(n, 20))))"
        " FROM generate_series(1, 1000) n"
    )
    in_parallel(4, lambda _: db.connect().one(sql))
    assert conn.rows("SELECT count FROM rate_limit.events") == [(200,)] * 20


def test_a_rule_set_cannot_push_out_anothers(conn: Conn):
    for name in ("quiet", "loud"):
        conn.define(name, [per_user(0)])
    conn.allow("quiet", {"id": 1})
    conn.one(FLOOD, "loud")
    sql = "SELECT rule_set, count(*) FROM rate_limit.events GROUP BY 1 ORDER BY 1"
    assert conn.rows(sql) == [("loud", 1000), ("quiet", 1)]


def test_a_key_that_is_still_denied_keeps_its_count_in_a_flood(conn: Conn):
    conn.define("api", [per_user(0)])
    conn.allow("api", {"id": 0})
    conn.at(600)
    conn.one(
        "SELECT count(rl_allow('api', jsonb_build_object('id', n * sign(mod(n, 10))::int)))"
        " FROM generate_series(1, 5000) n"
    )
    sql = "SELECT count, first_at FROM rate_limit.events WHERE key = 'user:0'"
    assert conn.rows(sql) == [(501, T0)]


@pytest.mark.parametrize(
    ("match", "rule", "key"), [({"id": 1}, "user", "user:1"), ({"agent": "bot"}, "ip", "192.0.2.1")]
)
def test_a_banned_call_is_a_denial_with_the_callers_key(
    conn: Conn, match: dict[str, object], rule: str, key: str
):
    conn.define("api", [shared(5), per_minute(5, "{ip|ip}", "ip"), per_user(5)])
    conn.one("SELECT rl_ban('api', %s)", match)
    context = {"id": 1, "ip": "192.0.2.1", "agent": "bot"}
    assert [conn.allow("api", context) for _ in range(2)] == [False, False]
    sql = "SELECT allowed, reason, rule, key, count FROM rate_limit.events"
    assert conn.rows(sql) == [(False, "banned", rule, key, 2)]
    conn.one("SELECT rl_forget('api', %s)", context)
    assert conn.rows(sql) == []


@pytest.mark.parametrize("match", [{"ip": "192.0.2.1"}, {"email": "ann@example.org"}])
@pytest.mark.parametrize("skip", [{"mode": "off"}, {"when": "$.id == 2"}])
def test_a_banned_call_logs_no_key_of_a_rule_that_does_not_apply(
    conn: Conn, match: dict[str, str], skip: dict[str, str]
):
    own, included = per_minute(5, "{email}", "own", **skip), {"include": "inner", **skip}
    conn.define("inner", [per_minute(5, "{email}", "included")])
    conn.define("api", [own, included, per_user(5)])
    conn.define("keyless", [own, included, shared(5)])
    for rule_set in ("api", "keyless"):
        conn.one("SELECT rl_ban(%s, %s)", rule_set, match)
        assert not conn.allow(rule_set, {"id": 1, "ip": "192.0.2.1", "email": "ann@example.org"})
    events = conn.rows("SELECT reason, rule, key FROM rate_limit.events ORDER BY rule_set")
    assert events == [("banned", "user", "user:1"), ("banned", None, None)]


def test_a_banned_caller_who_is_also_exempt_has_a_key_in_the_log(conn: Conn):
    conn.define("api", [per_user(5)])
    conn.one("SELECT rl_exempt('api', %s)", {"id": 1})
    conn.one("SELECT rl_ban('api', %s)", {"id": 1})
    assert not conn.allow("api", {"id": 1})
    assert conn.rows("SELECT reason, key FROM rate_limit.events") == [("banned", "user:1")]


def test_a_key_that_is_cut_has_the_digest_of_all_of_it(conn: Conn):
    conn.define("api", [per_minute(0, "{id}", "user")])
    start = "k" * 189
    for key in (start, f"{start}é"):
        conn.allow("api", {"id": key})
    digest = hashlib.sha256(f"{start}é".encode()).digest()[:16]
    sql = "SELECT key, key_digest FROM rate_limit.events ORDER BY id"
    assert conn.rows(sql) == [(start, None), (start, digest)]


def test_no_event_is_lost_among_expired_counters(new_server: NewServer) -> None:
    conn = new_server().create_database().connect()
    policy = {"algorithm": "fixed_window", "limit": 0, "window": 60}
    deny = "SELECT count(rl_allow(%s, jsonb_build_object('id', n))) FROM generate_series(1, %s) n"
    for rule_set in map(str, range(24)):
        conn.define(rule_set, [{"name": "n", "key": "{id}", "policy": policy}])
        conn.execute("SET rate_limit.log_events = none")
        conn.one(deny, rule_set, 10_000)
        conn.execute("RESET rate_limit.log_events")
        conn.one(deny, rule_set, 900)
    assert conn.one("SELECT count(*) FROM rate_limit.events") == 24 * 900
