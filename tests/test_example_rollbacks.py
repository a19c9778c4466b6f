"""In the examples and recipes that limit requests, a request that rolls back is not free."""

from typing import Any

import pytest

from harness import ROOT, Conn, Database
from harness.examples import load
from harness.manual import statements

ACCOUNT = {"id": 7, "monthly_dollars": 5, "time_zone": "UTC", "subscribed_at": "2039-01-01"}
#: Meets the `when` of every rule below, and has all that any of them reads.
CONTEXT = {
    "ip": "192.0.2.1",
    "method": "GET",
    "path": "/login",
    "email": "a@example.org",
    "tenant": "acme",
    "user": {"id": 7, "plan": "pro"},
    "jwt": {"sub": "7", "requests": 2, "penalty": "10 min"},
    "key": "user123",
    "max_burst": 15,
    "count": 30,
    "period": 60,
    "account": ACCOUNT,
    "tokens": 1,
    "dollars": 1,
}


def rules_that_keep_a_rolled_back_charge(conn: Conn, rule_set: str) -> set[str]:
    def allowances() -> dict[str, Any]:
        rules = conn.peek(rule_set, CONTEXT)["rules"]
        return {rule["name"]: (rule["remaining"], rule["reset_at"]) for rule in rules}

    conn.at(0)
    before = allowances()
    with conn.transaction(force_rollback=True):
        # Unlike rl_consume, this also suits a set with a concurrency rule.
        assert conn.one("SELECT rl_reserve(%s, %s)", rule_set, CONTEXT)["allowed"]
    return {name for name, allowance in allowances().items() if allowance != before[name]}


@pytest.mark.parametrize(
    ("script", "rule_set", "rules"),
    [
        ("job_queue/schema.sql", "partner", {"pace"}),
        ("llm_gateway/schema.sql", "llm", {"requests"}),
        ("sharding/shard.sql", "api", {"tenant", "shard"}),
    ],
)
def test_examples(empty_db: Database, script: str, rule_set: str, rules: set[str]) -> None:
    conn = empty_db.connect()
    conn.execute("DO $$ BEGIN CREATE ROLE router; EXCEPTION WHEN duplicate_object THEN END $$")
    load(empty_db, script)
    assert rules_that_keep_a_rolled_back_charge(conn, rule_set) == rules


@pytest.mark.parametrize("page", ["recipes.md", "migrating.md", "clients.md", "console.md"])
def test_every_rule_of_the_recipes(conn: Conn, page: str) -> None:
    for statement in statements(ROOT / "docs" / page):
        if statement.startswith("SELECT rl_define"):
            conn.execute(statement)
    rule_sets = conn.rows("SELECT rule_set, array_agg(name) FROM rate_limit.rules GROUP BY 1")
    assert rule_sets
    for rule_set, rules in rule_sets:
        assert rules_that_keep_a_rolled_back_charge(conn, rule_set) == set(rules), rule_set
