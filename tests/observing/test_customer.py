"""rl_usage, rl_key_usage and rl_reset_key."""

from datetime import timedelta

import pytest

from harness import T0, Conn, Database, NewServer, raises
from harness.rules import per_minute, per_user, shared

USAGE = """SELECT rule, key, "limit", used, remaining FROM rl_usage('api', %s)"""
KEY_USAGE = """SELECT rule, "limit", used FROM rl_key_usage('api', %s)"""


def test_a_partial_context_picks_rules_whatever_their_when(conn: Conn):
    conn.define("base", [per_user(9, "writes", when='$.method == "POST"')])
    pair = per_minute(7, "{id}:{ip}", "pair")
    conn.define("api", [per_user(5), pair, shared(50), {"include": "base"}])
    conn.consume("api", {"id": 1, "ip": "a"}, 2)
    assert conn.rows(USAGE, {"id": 1}) == [
        ("user", "user:1", 5, 2, 3),
        ("writes", "user:1", 9, 0, 9),
    ]
    with raises("22023"):
        conn.rows(USAGE, {"user": 1})


def test_the_limit_is_that_of_the_latest_call_or_else_the_contexts(conn: Conn):
    pro = {"when": '$.plan == "pro"', "algorithm": "quota", "limit": "$.max"}
    free = {"algorithm": "fixed_window", "limit": 2, "window": 60}
    conn.define("api", [per_user(0, policy=[pro, free])])
    conn.consume("api", {"id": 1})
    conn.at(1)
    conn.consume("api", {"id": 1, "plan": "pro", "max": 70}, 4)
    assert conn.rows(USAGE, {"id": 1}) == [("user", "user:1", 70, 4, 66)]
    assert conn.rows(USAGE, {"id": 2}) == [("user", "user:2", 2, 0, 2)]
    assert conn.rows(USAGE, {"id": 2, "plan": "pro"}) == [("user", "user:2", None, 0, None)]


@pytest.mark.parametrize("block_for", [None, 300])
def test_denials_and_blocks_are_shown(conn: Conn, block_for: int | None):
    conn.define("api", [per_user(1, block_for=block_for)])
    for second in range(4):
        conn.at(second)
        conn.allow("api", {"id": 1})
    conn.consume("api", {"id": 1})
    conn.peek("api", {"id": 1})
    sql = "SELECT denied, last_denied_at, blocked_until FROM rl_usage('api', %s)"
    until = block_for and T0 + timedelta(seconds=1 + block_for)
    assert conn.rows(sql, {"id": 1}) == [(4, T0 + timedelta(seconds=3), until)]
    assert conn.rows(sql, {"id": 2}) == [(0, None, None)]


def test_a_key_from_the_views_can_be_read_and_reset(conn: Conn):
    rules = [per_minute(1, "{mail|hash}", "mail", block_for=60), per_minute(5, "{ip|ip}", "net")]
    conn.define("api", rules)
    call = {"mail": "a@example.org", "ip": "2001:db8::1"}
    assert [conn.allow("api", call) for _ in range(2)] == [True, False]
    digest = conn.one("SELECT key FROM rate_limit.events")
    assert conn.rows(KEY_USAGE, digest) == [("mail", 1, 1)]
    assert conn.rows(KEY_USAGE, "2001:db8::/64") == [("net", 5, 1)]
    assert conn.rows(KEY_USAGE, "192.0.2.1") == [("net", 5, 0)]
    assert conn.one("SELECT rl_reset_key('api', %s, 'net')", digest) == 0
    assert conn.one("SELECT rl_reset_key('api', %s)", digest) == 2
    assert conn.allow("api", call)
    with raises("22023"):
        conn.one("SELECT rl_reset_key('api', '')")
    with raises("54000", "64 kB"):
        conn.one("SELECT rl_reset_key('api', repeat('x', 65537))")


def test_a_window_that_calls_supply_is_found(conn: Conn):
    policy = {"algorithm": "fixed_window", "limit": 3, "window": "$.window"}
    conn.define("api", [per_user(0, policy=policy)])
    conn.consume("api", {"id": 1, "window": 17})
    assert conn.rows(USAGE, {"id": 1}) == [("user", "user:1", 3, 1, 2)]
    assert conn.one("SELECT rl_reset_key('api', 'user:1')") == 1


def test_a_transaction_sees_its_own_reset(conn: Conn):
    conn.define("api", [per_user(5)])
    conn.consume("api", {"id": 1})
    with conn.transaction(force_rollback=True):
        conn.one("SELECT rl_reset_key('api', 'user:1')")
        assert conn.rows(KEY_USAGE, "user:1") == [("user", 5, 0)]
    assert conn.rows(KEY_USAGE, "user:1") == [("user", 5, 1)]


def test_usage_is_read_from_disk_and_takes_no_shared_memory(new_server: NewServer):
    db = new_server().create_database().freeze()
    db.connect().define("api", [per_user(5, storage="logged")])
    db.connect().consume("api", {"id": 1}, 2)
    db.server.restart()
    conn = db.connect()
    assert conn.rows(USAGE, {"id": 1}) == [("user", "user:1", 5, 2, 3)]
    assert conn.one("SELECT counters FROM rate_limit.memory") == 0


@pytest.mark.parametrize(
    ("call", "allowed"),
    [
        ("""rl_usage('api', '{"id": 1}')""", {"caller", "manager"}),
        ("""rl_explain('api', '{"id": 1}')""", {"caller", "manager", "monitor"}),
        ("rl_key_usage('api', 'user:1')", {"monitor"}),
        ("rl_reset_key('api', 'user:1')", {"manager"}),
    ],
)
def test_rights(db: Database, conn: Conn, call: str, allowed: set[str]):
    conn.define("api", [per_user(5)])
    conn.execute("""
        CREATE ROLE monitor LOGIN IN ROLE pg_monitor; CREATE ROLE stranger LOGIN;
        CREATE ROLE caller LOGIN; CREATE ROLE manager LOGIN;
        SELECT rl_grant('api', 'caller'), rl_grant('api', 'manager', manage => true)""")
    for role in ("monitor", "stranger", "caller", "manager"):
        if role in allowed:
            assert len(db.connect(role).rows(f"SELECT {call}")) == 1
        else:
            with raises("42501"):
                db.connect(role).rows(f"SELECT {call}")


def test_credit_and_overrides_are_shown(conn: Conn):
    conn.define("api", [per_user(0, policy={"algorithm": "quota", "limit": 10})])
    conn.consume("api", {"id": 1}, 4)
    columns = """"limit", remaining, credit, override ->> 'note'"""
    for user, remaining in [(1, 21), (2, 25)]:
        conn.one("SELECT rl_credit('api', %s, 5, 'user')", {"id": user})
        conn.one("SELECT rl_override('api', %s, factor => 2, note => 'deal')", {"id": user})
        expected = [(20, remaining, 5, "deal")]
        assert conn.rows(f"SELECT {columns} FROM rl_usage('api', %s)", {"id": user}) == expected
        assert conn.rows(f"SELECT {columns} FROM rl_key_usage('api', 'user:{user}')") == expected
    conn.one("SELECT rl_ban('api', %s, note => 'abuse')", {"id": 3})
    assert conn.rows(f"SELECT {columns} FROM rl_usage('api', %s)", {"id": 3}) == [
        (10, 10, 0, "abuse")
    ]
