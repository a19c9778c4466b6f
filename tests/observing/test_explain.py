"""rl_explain."""

from typing import Any

from harness import Conn, Database, raises
from harness.rules import per_user, shared

PLANS = [
    {"when": '$.plan == "pro"', "algorithm": "sliding_window", "limit": "$.max", "window": "2 min"},
    {"algorithm": "token_bucket", "capacity": 10, "refill_rate": 2},
]


def explain(conn: Conn, context: dict[str, Any], cost: int = 1) -> Any:
    return conn.one("SELECT rl_explain('api', %s, %s)", context, cost)


def test_it_says_which_rules_apply_and_why_not(conn: Conn):
    conn.define("public", [shared(5)])
    optional, off = per_user(5, when="$.id != null"), per_user(5, "old", mode="off")
    conn.define("api", [{"include": "public"}, optional, off])
    included, optional, off = rules = explain(conn, {})
    assert [(rule["rule_set"], rule["name"], rule["applies"]) for rule in rules] == [
        ("public", "global", True),
        ("api", "user", False),
        ("api", "old", False),
    ]
    assert included["key"] == "global"
    assert "when" in optional["why"]
    assert "off" in off["why"]


def test_it_shows_the_key_case_parameters_and_cost(conn: Conn):
    conn.define("api", [per_user(0, policy=PLANS), shared(100, cost="$.max * 2")])
    plan, priced = explain(conn, {"id": 7, "plan": "pro", "max": 30}, cost=4)
    assert (plan["key"], plan["case"], plan["cost"], priced["cost"]) == ("user:7", 1, 4, 60)
    assert plan["parameters"] == {"algorithm": "sliding_window", "limit": 30, "window": 120}
    assert (plan["counts"], plan["storage"]) == ("commits", "unlogged")

    plan, _ = explain(conn, {"id": 7, "max": 1})
    assert (plan["case"], plan["parameters"]["capacity"]) == (2, 10)


def test_it_shows_the_state_and_changes_nothing(conn: Conn):
    conn.define("api", [shared(5, block_for=600)])
    conn.consume("api", cost=3)
    views = [f"TABLE rate_limit.{view}" for view in ("usage", "stats", "events")]
    before = [conn.rows(view) for view in views]
    for cost, reason in [(2, None), (3, "limit"), (6, "cost"), (2, None)]:
        state = explain(conn, {}, cost)[0]["state"]
        assert (state["allowed"], state["reason"], state["used"]) == (reason is None, reason, 3)
    assert (state["remaining"], state["reset_at"]) == (2, "2040-01-01T00:01:00+00:00")
    assert [conn.rows(view) for view in views] == before

    conn.consume("api", cost=3)
    state = explain(conn, {})[0]["state"]
    assert (state["reason"], state["blocked_until"]) == ("blocked", "2040-01-01T00:10:00+00:00")


def test_it_fails_as_a_call_would(conn: Conn):
    conn.define("api", [per_user(5)])
    with raises("22023", "user", "id"):
        explain(conn, {})
    with raises("42704", "missing"):
        conn.one("SELECT rl_explain('missing', '{}')")
    with raises("22004"):
        conn.one("SELECT rl_explain('api', NULL)")


def test_it_is_for_observers_and_roles_with_a_grant(db: Database, conn: Conn):
    conn.define("api", [shared(5)])
    conn.execute("""
        CREATE ROLE monitor LOGIN IN ROLE pg_monitor; CREATE ROLE caller LOGIN;
        GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA public TO PUBLIC""")
    assert explain(db.connect("monitor"), {})[0]["applies"]
    with raises("42501"):
        explain(db.connect("caller"), {})
    conn.execute("SELECT rl_grant('api', 'caller')")
    assert explain(db.connect("caller"), {})[0]["applies"]
