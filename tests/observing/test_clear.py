"""rl_clear, and the usage of one rule set."""

import pytest

from harness import Conn, Database, NewServer, eventually, raises
from harness.quotas import Customer
from harness.rules import per_user, quota, rule, shared

QUOTA = {"algorithm": "quota", "limit": 10}
USAGE = "SELECT rule_set, rule, used FROM rate_limit.usage ORDER BY 1, 2"


def test_it_forgets_usage_and_blocks_and_nothing_else(db: Database, conn: Conn):
    conn.define("base", [shared(9)])
    conn.define("api", [per_user(1, block_for=600), {"include": "base"}])
    conn.execute("CREATE ROLE app LOGIN; SELECT rl_grant('api', 'app')")
    assert [conn.allow("api", {"id": 1}) for _ in range(2)] == [True, False]
    with raises("42501"):
        db.connect("app").one("SELECT rl_clear('api')")
    conn.execute("SELECT rl_grant('api', 'app', true)")
    db.connect("app").one("SELECT rl_clear('api')")
    assert conn.rows(USAGE) == [("base", "global", 1)]
    assert conn.allow("api", {"id": 1})
    assert conn.rows("SELECT allowed, denied FROM rate_limit.stats WHERE rule = 'user'") == [(2, 1)]
    conn.one("SELECT rl_clear('api', 'global')")
    assert conn.rows(USAGE) == [("api", "user", 1)]


def test_it_follows_the_transaction_and_a_rename(conn: Conn):
    conn.define("api", [per_user(9, counts="attempts")])
    conn.one("SELECT rl_clear('api')")
    conn.consume("api", {"id": 1}, 2)
    with conn.transaction(force_rollback=True):
        conn.one("SELECT rl_clear('api')")
        assert conn.consume("api", {"id": 1})["remaining"] == 8
    conn.execute("UPDATE rate_limit.rules SET name = 'person'; SELECT rl_rename('api', 'web')")
    assert conn.rows(USAGE) == [("web", "person", 2)]


@pytest.mark.parametrize("cost", [1, 7])
def test_an_earlier_reservation_settles_without_touching_new_usage(conn: Conn, cost: int):
    conn.define("api", [shared(0, policy=QUOTA)])
    token = conn.one("SELECT rl_reserve('api', '{}', 5)")["reservation"]
    conn.one("SELECT rl_clear('api')")
    conn.consume("api", cost=2)
    settled = conn.one("SELECT rl_settle(%s, cost => %s)", token, cost)
    assert (settled["status"], settled["rules"][0]["name"]) == ("settled", "global")
    assert conn.rows(USAGE) == [("api", "global", 2)]


def test_the_old_counters_are_cleaned_up(new_server: NewServer):
    db = new_server().create_database()
    conn = db.connect()
    rules = [per_user(0, it, policy=QUOTA, storage=it) for it in ("logged", "unlogged", "memory")]
    conn.define("api", rules)
    fill = "SELECT count(rl_allow('api', jsonb_build_object('id', generate_series))) FROM "
    conn.one(fill + "generate_series(1, 50)")
    db.server.restart()
    conn = db.connect()
    conn.one(fill + "generate_series(40, 60)")
    conn.one("SELECT rl_clear('api')")
    left = """SELECT (SELECT count(*) FROM rate_limit.logged_counters WHERE rule = 'logged')
        + (SELECT count(*) FROM rate_limit.unlogged_counters WHERE rule = 'unlogged')
        + (SELECT count(*) FROM rate_limit.journal WHERE rule = 'logged')"""
    conn.allow("api", {"id": 1})
    eventually(lambda: conn.allow("api", {"id": 1}, 0) and conn.one(left) == 0)
    assert conn.one("SELECT counters FROM rate_limit.memory") <= 3
    assert [used for _, _, used in conn.rows(USAGE)] == [1, 1, 1]


def test_the_usage_of_one_rule_set_is_that_of_the_view(conn: Conn):
    for name in ("ap", "api"):
        conn.define(name, [per_user(9, storage="logged"), shared(9)])
        conn.consume(name, {"id": 1}, len(name))
    conn.one("SELECT rl_rename('ap', 'web')")
    for name in ("web", "api"):
        rows = conn.rows("SELECT * FROM rate_limit.usage_rows(%s) ORDER BY 2", name)
        assert len(rows) == 2
        assert rows == conn.rows(
            "SELECT * FROM rate_limit.usage WHERE rule_set = %s ORDER BY 2", name
        )


def test_credit_and_history_outlast_it_and_its_cleanup(new_server: NewServer):
    db = new_server().create_database().freeze()
    conn = db.connect()
    conn.define("api", [per_user(0, policy={**QUOTA, "period": "1 day", "keep": "1 year"})])
    conn.one("SELECT rl_credit('api', %s, 5, 'user')", {"id": 1})
    conn.consume("api", {"id": 1}, 3)
    db.server.restart()
    conn = db.connect()
    rows = "SELECT count(*) FROM rate_limit.logged_counters"
    before = conn.one(rows)
    conn.one("SELECT rl_clear('api')")
    eventually(lambda: conn.allow("api", {"id": 1}, 0) and conn.one(rows) == before - 1)
    assert conn.rows("SELECT used, credit FROM rl_usage('api', %s)", {"id": 1}) == [(0, 5)]
    assert conn.one("SELECT used FROM rl_history('api', %s)", {"id": 1}) == 3


def test_a_rollback_undoes_the_clearing_of_a_rule_that_it_has_put_back(conn: Conn) -> None:
    ann = Customer(conn).define("attempts")
    ann.consume(8)
    conn.define("r", [rule(quota(1), name="other")])
    with conn.transaction(force_rollback=True):
        ann.define("attempts")
        conn.one("SELECT rl_clear('r')")
        assert ann.consume(4)["remaining"] == 6
    assert ann.define("attempts").left() == 2
