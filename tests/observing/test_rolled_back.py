"""Users' own tests, which run in transactions that are rolled back."""

import json
from contextlib import ExitStack
from typing import Any

import pytest

from harness import Conn, Database, NewServer, raises
from harness.rules import per_user

LOGIN = [per_user(2, block_for="1 hour")]
DEFINITIONS = [
    f"SELECT rl_define('api', '{json.dumps(LOGIN)}')",
    "INSERT INTO rate_limit.rules (rule_set, name, key, policy, block_for)"
    f" VALUES ('api', 'user', 'user:{{id}}', '{json.dumps(LOGIN[0]['policy'])}', '1 hour')",
]
POLICIES = [
    {"algorithm": "fixed_window", "limit": 5, "window": 60},
    {"algorithm": "sliding_window", "limit": 5, "window": 60},
    {"algorithm": "sliding_window_counter", "limit": 5, "window": 60},
    {"algorithm": "token_bucket", "capacity": 5, "per": 60},
    {"algorithm": "shaping_leaky_bucket", "leak_rate": 1, "per": 20},
    {"algorithm": "quota", "limit": 5, "period": "1 day"},
]


def run_test(conn: Conn) -> list[Any]:
    conn.at(0)
    answers = [conn.consume("api", {"id": 1}) for _ in range(2)]
    with raises("PT429"), conn.transaction():
        conn.one("SELECT rl_enforce('api', %s)", {"id": 1})
    conn.at(120)
    answers.append(conn.consume("api", {"id": 1}))
    assert [answer["reason"] for answer in answers] == [None, None, "blocked"]
    return answers + conn.rows("SELECT * FROM rl_usage('api', %s)", {"id": 1})


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("setup", [*DEFINITIONS, "SELECT rl_clear('api')"])
def test_a_plain_role_gets_the_same_answers_twice(
    live_db: Database, live: Conn, setup: str, nested: bool
):
    live.execute("CREATE ROLE tester LOGIN; GRANT SET ON PARAMETER rate_limit.now TO tester")
    if "rl_clear" in setup:
        live.define("api", LOGIN)
        live.execute("SELECT rl_grant('api', 'tester', true)")
    else:
        live.execute("GRANT ALL ON rate_limit.rules TO tester")
    tester, runs = live_db.connect("tester"), []
    with ExitStack() as outer:
        if nested:
            outer.enter_context(tester.transaction())
        for _ in range(2):
            with tester.transaction(force_rollback=True):
                tester.execute(setup)
                runs.append(run_test(tester))
    assert runs[0] == runs[1]


def test_a_rolled_back_rule_set_leaves_no_row(new_server: NewServer):
    db = new_server().create_database()
    conn = db.connect()
    with conn.transaction(force_rollback=True):
        conn.define("api", LOGIN)
        run_test(conn)
    db.server.restart()
    assert db.connect().one("SELECT count(*) FROM rate_limit.logged_counters") == 0


@pytest.mark.parametrize("edit", [DEFINITIONS[0], "DELETE FROM rate_limit.rules;" + DEFINITIONS[1]])
def test_a_rolled_back_edit_keeps_the_attempts_of_an_old_rule(live: Conn, edit: str):
    live.at(0)
    live.define("api", LOGIN)
    with live.transaction(force_rollback=True):
        live.execute(edit)
        live.consume("api", {"id": 1})
    assert live.one("SELECT used FROM rate_limit.usage") == 1


@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: policy["algorithm"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_rolled_back_call_leaves_no_trace_of_its_time(conn: Conn, policy: Any, nested: bool):
    conn.define("api", [{"name": "n", "key": "{id}", "policy": policy, "storage": "logged"}])

    def call(user: int, second: int) -> Any:
        conn.at(second)
        return {**conn.consume("api", {"id": user}), "rules": None}

    assert call(1, 0) == call(2, 0)
    with ExitStack() as outer:
        if nested:
            outer.enter_context(conn.transaction())
            assert call(1, 1) == call(2, 1)
        with conn.transaction(force_rollback=True):
            for second in (30, 200_000, 400_000):
                call(1, second)
        for second in (2, 3, 61, 63):
            assert call(1, second) == call(2, second)
    assert len(set(conn.rows("SELECT used, reset_at FROM rate_limit.usage"))) == 1


def test_a_rolled_back_edit_keeps_the_credit_that_others_gave(live_db: Database, live: Conn):
    rules = [per_user(0, policy={"algorithm": "quota", "limit": 5})]
    live.define("api", rules)
    other, credit = live_db.connect(), "SELECT rl_credit('api', %s, 5, 'user')"
    other.one(credit, {"id": 2})
    with live.transaction(force_rollback=True):
        live.define("api", rules)
        live.consume("api", {"id": 1})
        other.one(credit, {"id": 1})
    assert live.one("SELECT credit FROM rl_usage('api', %s)", {"id": 1}) == 5
