"""Whatever is asked gets an answer or a documented error: never XX000, never a crash.

FUZZ_SEEDS=500 scripts/pytest tests/engine/test_generated.py runs a longer search.
"""

import os
import re
from collections import Counter
from typing import Any

import psycopg
import pytest

from harness import Conn, Database
from harness.generator import EXTREME_CLOCKS, Generator
from harness.rules import Json, fixed, rule

DOCUMENTED = {"PT429", "PGRST", "22023", "22004", "42704", "54000"}
GIVES_CREDIT = re.compile("rl_credit|rollover")
ARGUMENTS = "'r', %(context)s::jsonb, %(cost)s::numeric"
CALLS = [
    *[f"rl_{name}({ARGUMENTS})" for name in ("consume", "consume", "consume", "allow", "enforce")],
    *[f"rl_{name}({ARGUMENTS})" for name in ("peek", "charge", "enforce_request", "explain")],
    f"rl_headers(rl_consume({ARGUMENTS}))",
    f"rl_wait({ARGUMENTS}, '1 ms')",
    f"rl_charge({ARGUMENTS}, %(id)s, %(at)s::timestamptz)",
    f"rl_refund({ARGUMENTS}, %(rule)s)",
    f"rl_refund({ARGUMENTS}, %(rule)s, %(id)s)",
    f"rl_reserve({ARGUMENTS}, %(id)s, %(interval)s::interval)",
    *[f"rl_reserve({ARGUMENTS})"] * 3,
    "rl_settle(%(token)s, %(context)s::jsonb)",
    "rl_settle(%(token)s, cost => %(cost)s::numeric)",
    "rl_cancel(%(token)s)",
    "rl_extend(%(token)s, %(interval)s::interval)",
    f"rl_credit({ARGUMENTS}, 'a', %(id)s, %(expiry)s::timestamptz)",
    f"rl_credit({ARGUMENTS}, %(rule)s)",
    "rl_revoke_credit('r', %(context)s::jsonb, 'a', %(credit)s)",
    "count(*) FROM rl_credits('r', %(context)s::jsonb)",
    "count(*) FROM rl_usage('r', %(context)s::jsonb)",
    "count(*) FROM rl_history('r', %(context)s::jsonb)",
    "count(*) FROM rate_limit.history",
    "rl_reset('r', %(context)s::jsonb, %(rule)s)",
    "rl_block('r', %(context)s::jsonb, %(interval)s::interval, %(rule)s)",
    "count(*) FROM rate_limit.usage",
]


def check_decision(decision: Json, has_credit: bool) -> None:
    assert decision["allowed"] == (decision["failed_rule"] is None) == (decision["reason"] is None)
    assert (decision["available_at"] is None) == (decision["retry_after"] is None)
    if decision["retry_after"] is not None:
        assert decision["retry_after"] > 0 or (decision["allowed"] and decision["retry_after"] == 0)
    for entry in [decision, *decision["rules"]]:
        if entry["remaining"] is not None:
            assert entry["remaining"] >= 0
            assert has_credit or entry["remaining"] <= entry["limit"]


class Session:
    """A connection that notes what was answered and what was refused."""

    def __init__(self, conn: Conn, answered: Counter[str], history: list[str]) -> None:
        self.conn = conn
        self.answered = answered
        self.history = history
        self.token = "unknown"
        conn.execute("SET statement_timeout = '30s'")

    def ask(self, call: str, **arguments: Any) -> Any:
        sql = psycopg.ClientCursor(self.conn).mogrify(f"SELECT {call}", arguments)
        self.history.append(f"[{self.conn.info.backend_pid}] {sql[:2000]};")
        try:
            with self.conn.transaction():
                answer = self.conn.one(sql)
        except psycopg.Error as error:
            assert error.sqlstate in DOCUMENTED, "\n".join([*self.history, str(error)])
            return None
        self.answered[call] += 1
        return answer

    def step(self, generator: Generator) -> None:
        if generator.chance(0.3):
            self.ask("set_config('rate_limit.now', %(now)s, false)", now=generator.clock())
        answer = self.ask(
            generator.choice(CALLS),
            context=generator.context(),
            cost=generator.cost(),
            interval=generator.interval(),
            rule=generator.choice([None, "a", "a", "b"]),
            # Calls on one id may wait for each other, so each connection has its own.
            id=generator.choice([None, None, f"{self.conn.info.backend_pid}"]),
            token=self.token,
            credit=f"{self.conn.info.backend_pid}",
            at=generator.earlier(),
            expiry=generator.choice([None, "2040-02-01Z", "2041-01-01Z", *EXTREME_CLOCKS[-5:]]),
        )
        if isinstance(answer, dict) and "allowed" in answer:
            self.history.append(f"-- {answer}")
            self.token = answer.get("reservation", self.token)
            try:
                check_decision(answer, any(map(GIVES_CREDIT.search, self.history)))
            except AssertionError as error:
                error.add_note("\n".join(self.history))
                raise


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_SEEDS", "3"))))
def test_generated_calls(db: Database, conn: Conn, seed: int) -> None:
    generator = Generator(seed)
    answered: Counter[str] = Counter()
    history: list[str] = []
    editor, first, second = (Session(db.connect(), answered, history) for _ in range(3))
    conn.define("base", [rule(fixed(50, 1))])
    for _ in range(100):
        if generator.chance(0.5):
            editor.ask("rl_drop('r')")
            history.clear()
        if editor.ask("rl_define('r', %(rules)s::jsonb, true)", rules=generator.document()) is None:
            continue
        exported = conn.one("SELECT rl_export('r')::text")
        conn.define("r", exported)
        assert conn.one("SELECT rl_export('r')::text") == exported
        for _ in range(3):
            with first.conn.transaction(force_rollback=generator.chance(0.4)):
                for _ in range(7):
                    generator.choice([first, second]).step(generator)
    # It answers only if the same connection has topped up the same key.
    rare = {call for call in CALLS if "rl_revoke_credit" in call}
    assert set(CALLS) - rare <= set(answered), "the generator is too wild to reach every function"
