"""rl_simulate."""

import json
import random
import re
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytest

from harness import ROOT, T0, Conn, Database, raises
from harness.quotas import day
from harness.rules import fixed, per_user, quota, rule, shared

START = f"timestamptz '{T0}'"


def calls(count: int, gap: str = "1 s", user: str = "1") -> str:
    """A query for calls at even gaps. `user` is an expression in n."""
    return (
        f"SELECT {START} + n * interval '{gap}', jsonb_build_object('id', {user})"
        f" FROM generate_series(0, {count - 1}) AS n"
    )


def failed_rules(conn: Conn, rules: Any, query: str) -> list[str | None]:
    rows = conn.rows("SELECT allowed, failed_rule FROM rl_simulate(%s, %s)", rules, query)
    assert all(allowed == (rule is None) for allowed, rule in rows)
    return [rule for _, rule in rows]


def test_it_agrees_with_the_traces(conn: Conn):
    lines = (ROOT / "tests/data/traces.jsonl").read_text().splitlines()
    assert lines
    for trace in map(json.loads, lines):
        steps = conn.one("SELECT quote_literal(%s::jsonb)", trace["steps"])
        query = (
            f"SELECT {START} + (step ->> 'at_ms')::bigint * interval '1 ms', step"
            f" FROM jsonb_array_elements({steps}) AS step"
        )
        rules = [{"name": "traced", "key": "k", "cost": "$.cost", "policy": trace["policy"]}]
        assert conn.rows("SELECT * FROM rl_simulate(%s, %s)", rules, query) == [
            (
                T0 + timedelta(milliseconds=step["at_ms"]),
                step,
                step["allowed"],
                None if step["allowed"] else "traced",
            )
            for step in trace["steps"]
        ], trace["policy"]


def test_it_charges_all_rules_or_none(conn: Conn):
    found = failed_rules(conn, [shared(3), per_user(2)], calls(7, user="n / 4"))
    assert found == [None, None, "user", "user", None, "global", "global"]


def test_it_blocks_and_enforces_shadow_rules(conn: Conn):
    found = failed_rules(conn, [per_user(1, mode="shadow", block_for=70)], calls(5, "30 s"))
    assert found == [None, "user", "user", "user", None]


def test_it_neither_reads_nor_touches_real_counters(conn: Conn):
    conn.define("public", [shared(2)])
    conn.consume("public")
    views = [f"TABLE rate_limit.{view}" for view in ("usage", "stats", "events")]
    before = [conn.rows(view) for view in views]
    for _ in range(2):
        assert failed_rules(conn, [{"include": "public"}], calls(3)) == [None, None, "global"]
    assert [conn.rows(view) for view in views] == before


@pytest.mark.parametrize(
    ("query", "sqlstate"),
    [
        (calls(2, "-1 s"), "22023"),
        (f"SELECT {START}", "22023"),
        ("SELECT 1, 2", "22023"),
        (f"SELECT {START}, '{{\"id\": 1}}'::text", "22023"),
        (f"SELECT {START}, '{{}}'::jsonb", "22023"),
        (f"SELECT {START}, '[]'::jsonb", "22023"),
        ("SELECT timestamptz 'infinity', '{\"id\": 1}'::jsonb", "22023"),
        ("SELECT NULL::timestamptz, '{\"id\": 1}'::jsonb", "22004"),
        (f"SELECT {START}, NULL::jsonb", "22004"),
        ("SELEC", "42601"),
        (calls(3, user="1 / (n - 2)"), "22012"),
    ],
)
def test_a_bad_query_is_an_error(conn: Conn, query: str, sqlstate: str):
    with raises(sqlstate):
        failed_rules(conn, [per_user(5)], query)
    assert failed_rules(conn, [per_user(5)], calls(1)) == [None]


def test_bad_rules_are_an_error_even_without_rows(conn: Conn):
    with raises("22023", "user", "colour"):
        failed_rules(conn, [per_user(5, colour="red")], calls(0))
    with raises("22004"):
        failed_rules(conn, None, calls(0))


def test_the_query_runs_with_the_callers_rights(db: Database, conn: Conn):
    conn.execute(f"""
        CREATE ROLE monitor LOGIN IN ROLE pg_monitor; CREATE ROLE stranger LOGIN;
        GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA public TO PUBLIC;
        CREATE TABLE requests (at, context) AS {calls(2)}""")
    with raises("42501"):
        failed_rules(db.connect("stranger"), [shared(1)], calls(1))
    monitor = db.connect("monitor")
    with raises("42501", "requests"):
        failed_rules(monitor, [shared(1)], "TABLE requests")
    conn.execute("GRANT SELECT ON requests TO monitor")
    assert failed_rules(monitor, [shared(1)], "TABLE requests") == [None, "global"]


def test_a_million_rows_take_no_more_memory_than_a_tenth(conn: Conn):
    status = Path(f"/proc/{conn.info.backend_pid}/status")

    def peak_kb_after(rows: int) -> int:
        # Each user calls twice and never again, so old counters have to be forgotten as well.
        query = calls(rows, "10 ms", user="n / 2")
        denied = "SELECT count(*) FROM rl_simulate(%s, %s) WHERE NOT allowed"
        assert conn.one(denied, [per_user(1)], query) == rows // 2
        return int(re.findall(r"VmHWM:\s*(\d+) kB", status.read_text())[0])

    tenth = peak_kb_after(100_000)
    assert peak_kb_after(1_000_000) - tenth < 8_000


def test_only_live_counters_count_against_max_memory(conn: Conn) -> None:
    conn.execute("SET rate_limit.max_memory = '1MB'")
    replay = """SELECT timestamptz '2040-01-01' + n * interval '1 s', jsonb_build_object('id', n)
                FROM generate_series(1, 20000) n"""
    simulate = "SELECT count(*) FROM rl_simulate(%s, %s)"
    assert conn.one(simulate, [rule(fixed(1), key="{id}")], replay) == 20_000
    with raises("54000", "rate_limit.max_memory"):
        conn.one(simulate, [rule(quota(1), key="{id}")], replay)


def test_history_takes_no_memory(conn: Conn) -> None:
    conn.execute("SET rate_limit.max_memory = '1MB'")
    rules = [rule({**quota(1), "period": "day", "keep": "1 year"}, key="{id}")]
    assert failed_rules(conn, rules, calls(6000, "1 min", user="n")) == [None] * 6000


def test_what_is_left_of_a_quota_rolls_over(conn: Conn) -> None:
    rules = [rule({**quota(2), "period": "day", "rollover": 1})]
    query = f"""SELECT {START} + n * interval '1 day', jsonb_build_object()
                FROM unnest(ARRAY[0, 1, 1, 1, 1]) AS n"""
    assert failed_rules(conn, rules, query) == [None, None, None, None, "n"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("more", [{}, {"rollover": 2}, {"overage": 3}, {"keep": "1 year"}])
def test_it_agrees_with_real_calls_on_a_quota(conn: Conn, more: Any, seed: int) -> None:
    chance = random.Random(seed)
    policy = {**quota("$.limit"), "period": "day", "anchor": "$.since", **more}
    conn.define("real", [rule(policy, key="{id}", cost="$.cost")])
    conn.at(T0)
    conn.one("SELECT rl_override('real', %s, factor => 2, until => %s)", {"id": 0}, day(3))
    conn.execute("CREATE TABLE requests (n serial, at timestamptz, context jsonb)")
    now, expected = T0, []
    for _ in range(150):
        now += timedelta(hours=chance.choice([0, 0, 1, 2, 5]))
        context = {"id": chance.randrange(3), "cost": chance.randint(1, 9)}
        context |= {"limit": chance.choice([10, 10, 6]), "since": 3600 * chance.choice([0, 0, 9])}
        conn.at(now)
        expected.append(conn.consume("real", context)["failed_rule"])
        conn.one("INSERT INTO requests VALUES (DEFAULT, %s, %s) RETURNING n", now, context)
    conn.at(T0)
    query = "SELECT at, context FROM requests ORDER BY n"
    assert failed_rules(conn, [{"include": "real"}], query) == expected
