"""Listing all of a customer's overrides, and lifting one of them."""

import pytest

from harness import Conn, raises
from harness.overrides import ANN, CALL, IP, OFFICE, USER, after, define_api, put, rows


@pytest.mark.parametrize("key", ["{user.id}", "{user.id|hash}"])
def test_lifting_one_leaves_the_others_on_that_value(conn: Conn, key: str):
    conn.define("api", [{**USER, "key": key}])
    put(conn, "ban", ANN)
    put(conn, "override", ANN, factor=2)
    put(conn, "override", ANN, factor=3, rule="user")
    shown = conn.one("SELECT match FROM rate_limit.overrides LIMIT 1")
    assert [put(conn, "lift_one", shown, kind="ban") for _ in range(2)] == [True, False]
    assert put(conn, "lift_one", ANN, kind="scale")
    assert rows(conn) == [("api", "scale", "user")]
    assert not put(conn, "lift_one", ANN, kind="exempt", rule="user")
    assert put(conn, "lift_one", shown, kind="scale", rule="user")


def test_lifting_one_refuses_an_unknown_kind_or_rule_and_needs_manage(conn: Conn):
    define_api(conn)
    with raises("22023"):
        put(conn, "lift_one", ANN, kind="pause")
    with raises("42704"):
        put(conn, "lift_one", ANN, kind="scale", rule="usr")
    conn.execute("SELECT rl_grant('api', 'pg_monitor'); SET ROLE pg_monitor")
    with raises("42501"):
        put(conn, "lift_one", ANN, kind="ban")


def test_every_override_that_matches_is_listed_for_observers(conn: Conn):
    conn.define("base", [IP])
    conn.define("api", [USER, {"include": "base"}])
    put(conn, "ban", OFFICE, "base", note="Abuse")
    put(conn, "exempt", {"ip": "192.0.2.1"}, until=after(60))
    put(conn, "override", ANN, to_limit=5)
    put(conn, "override", ANN, factor=2, rule="user", until=after(5))
    put(conn, "ban", {"user": {"id": 8}})
    conn.one("SELECT rl_pause('api', '1 hour')")
    conn.at(10)
    sql = "SELECT * FROM rl_overrides('api', %s) ORDER BY kind"
    assert conn.rows(sql, CALL) == [
        ("base", "ban", OFFICE, None, None, None, None, "Abuse", False),
        ("api", "exempt", {"ip": "192.0.2.1"}, None, None, None, after(60), None, True),
        ("api", "scale", ANN, None, None, 5, None, None, True),
    ]
    assert [(row[1], row[-1]) for row in conn.rows(sql, OFFICE)] == [("ban", True)]

    conn.execute("SELECT rl_grant('api', 'pg_signal_backend'); SET ROLE pg_signal_backend")
    with raises("42501"):
        conn.rows(sql, CALL)
