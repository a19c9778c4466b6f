"""Checks that a big statement takes linear time, and that a backend's memory stays flat.

Run it with `scripts/python -m bench.scaling`. It exits with 1 if a bound is missed.
"""

import re
import statistics
import sys
from pathlib import Path
from typing import Any

from harness import Conn, Server

ROUNDS = 7
MOST_TIMES_A_TENTH = 12
MOST_GROWTH_KB = 1024
STORAGES = ["unlogged", "logged"]
#: A key, and the rows of the big statement.
SHAPES = {"One key": ("all", 1_000_000), "Distinct keys": ("{id}", 200_000)}
BUCKET = {"algorithm": "token_bucket", "capacity": 10**9, "refill_rate": 1, "per": "1 hour"}

# In the select list generate_series streams, so the statement itself keeps no rows in memory.
CALLS = """SELECT count(*) FILTER (WHERE {call})
           FROM (SELECT jsonb_build_object('id', generate_series(1, %s::int) %% %s) context) rows"""
ALLOW = CALLS.format(call="rl_allow('r', context)")
CONSUME = CALLS.format(call="(rl_consume('r', context) -> 'allowed')::boolean")


def connect(server: Server, **rule: Any) -> Conn:
    conn = server.create_database().connect()
    conn.define("r", [{"name": "n", "policy": BUCKET, **rule}])
    return conn


def call(conn: Conn, sql: str, rows: int, keys: int) -> None:
    if (allowed := conn.one(sql, rows, keys)) != rows:
        raise RuntimeError(f"only {allowed} of {rows} calls were allowed")


def processor_seconds(conn: Conn) -> float:
    """How long the backend has run. Unlike the wall clock, other processes hardly disturb it."""
    return int(Path(f"/proc/{conn.info.backend_pid}/schedstat").read_text().split()[0]) / 1e9


def statement_seconds(key: str, storage: str, rows: int) -> float:
    """One statement and its commit, on a new server so that no run inherits another's memory."""
    with Server() as server:
        conn = connect(server, key=key, storage=storage)
        conn.peek("r", {"id": 0})
        start = processor_seconds(conn)
        call(conn, ALLOW, rows, rows)
        return processor_seconds(conn) - start


def is_linear(shape: str, storage: str) -> bool:
    key, rows = SHAPES[shape]
    rounds = [
        [statement_seconds(key, storage, size) for size in (rows // 10, rows)]
        for _ in range(ROUNDS)
    ]
    tenth, whole = (statistics.median(times) for times in zip(*rounds, strict=True))
    figures = f"{tenth * 1000:.0f} ms | {whole * 1000:.0f} ms | {whole / tenth:.1f}"
    print(f"| {shape}, {rows:,} rows | `{storage}` | {figures} |", flush=True)
    return bool(whole <= MOST_TIMES_A_TENTH * tenth)


def private_kb(conn: Conn) -> int:
    status = Path(f"/proc/{conn.info.backend_pid}/status").read_text()
    return int(re.findall(r"RssAnon:\s+(\d+)", status)[0])


def stays_flat(label: str, transactions: int) -> bool:
    """Ten times a million calls on 1,000 keys, with paths for the condition and the cost."""
    with Server() as server:
        conn = connect(server, key="{id}", when="$.id >= 0", cost="$.id + 1")
        sizes = []
        for _ in range(10):
            for _ in range(transactions):
                call(conn, CONSUME, 1_000_000 // transactions, 1000)
            sizes.append(private_kb(conn))
    print(f"| {label} | {sizes[0]:,} kB | {sizes[-1]:,} kB |", flush=True)
    return max(sizes) - sizes[0] <= MOST_GROWTH_KB


def main() -> None:
    print("| Statement | Storage | A tenth | Whole | Ratio |\n|---|---|--:|--:|--:|")
    met = [is_linear(shape, storage) for shape in SHAPES for storage in STORAGES]
    print("\n| Calls in a transaction | After 1 million | After 10 million |\n|---|--:|--:|")
    met += [stays_flat("100", 10_000), stays_flat("1,000,000", 1)]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
