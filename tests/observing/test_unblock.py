"""A block's denials, and ending it without a reset."""

from harness import Conn, raises
from harness.rules import per_user

UNBLOCK = "SELECT rl_unblock_key('api', 'user:1', %s)"


def test_the_usage_view_counts_the_denials_of_a_counter_and_its_block(conn: Conn):
    conn.define("api", [per_user(1, block_for=600)])
    for user in (1, 1, 1, 1, 2):
        conn.allow("api", {"id": user})
    sql = "SELECT key, denied FROM rate_limit.usage ORDER BY key"
    assert conn.rows(sql) == [("user:1", 3), ("user:2", 0)]
    conn.at(300)
    assert conn.rows(sql) == [("user:1", 3)]


def test_unblocking_keeps_the_usage(conn: Conn):
    conn.define("api", [per_user(5)])
    conn.consume("api", {"id": 1}, 3)
    conn.one("SELECT rl_block('api', %s, '1 hour', 'user')", {"id": 1})
    assert [conn.one(UNBLOCK, "user") for _ in range(2)] == [True, False]
    assert conn.consume("api", {"id": 1})["remaining"] == 1
    with raises("42704"):
        conn.one(UNBLOCK, "usr")

    conn.one("SELECT rl_grant('api', 'pg_monitor')")
    conn.execute("SET ROLE pg_monitor")
    with raises("42501"):
        conn.one(UNBLOCK, "user")
