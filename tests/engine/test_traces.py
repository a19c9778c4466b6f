"""The reference traces, step by step through SQL. tests/data/README.md has their format."""

import json
from datetime import datetime, timedelta

import pytest

from harness import ROOT, T0, Conn
from harness.calls import define, pick
from harness.rules import Json
from harness.storage import STORAGES

LINES = (ROOT / "tests/data/traces.jsonl").read_text().splitlines()
TRACES = [json.loads(line) for line in LINES]


def milliseconds(instant: str) -> int:
    return -((T0 - datetime.fromisoformat(instant)) // timedelta(milliseconds=1))


def replay(conn: Conn, step: Json, context: Json) -> Json:
    """What the extension answers, in the form of a step."""
    conn.at(T0 + timedelta(milliseconds=step["at_ms"]))
    foreseen = conn.peek("r", context, step["cost"])
    decision = conn.consume("r", context, step["cost"])
    shared = ("allowed", "reason", "available_at", "retry_after")
    assert pick(foreseen, *shared) == pick(decision, *shared)
    return {
        **step,
        "allowed": decision["allowed"],
        "remaining": decision["remaining"],
        "reset_at_ms": milliseconds(decision["reset_at"]),
        "available_at_ms": milliseconds(decision["available_at"]),
    }


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("algorithm", sorted({trace["policy"]["algorithm"] for trace in TRACES}))
def test_every_step(solo: Conn, algorithm: str, storage: str) -> None:
    for line, trace in enumerate(TRACES, start=1):
        if trace["policy"]["algorithm"] != algorithm:
            continue
        define(solo, trace["policy"], key="{line}", storage=storage)
        for number, step in enumerate(trace["steps"], start=1):
            available = step["available_at_ms"]
            expected = {
                **step,
                "available_at_ms": step["at_ms"] if available is None else available,
            }
            assert replay(solo, step, {"line": line}) == expected, f"line {line}, step {number}"
