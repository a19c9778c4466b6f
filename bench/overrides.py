"""A rule set with many overrides and networks, beside the same set with none."""

import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from harness import Conn, Database, Server

from .bounds import Row, private_kb, processor_seconds, row
from .cases import KEYS, MANY, NONE_DENIED, WHOLE_CYCLE, filled, pick
from .postgres import Pgbench
from .rule_sets import ROOMY

ADDED_A_SECOND = 10
CONNECTIONS = 25

# Multiplying by a large odd number scatters ids over all IPv4 addresses.
CONTEXT = (
    "jsonb_build_object('id', {id}, 'ip', host('0.0.0.0'::inet + {id} * 2654435761 % 4294967296))"
)
CALL = f"rl_allow('bench', {CONTEXT})"
SCRIPT = f"{pick(KEYS)}SELECT {CALL.format(id=':id::bigint')};"

OVERRIDE = "rl_override(%(set)s, jsonb_build_object('id', {id}), factor => 2)"
# Ranges from /22 to /32, in which a few calls lie.
BAN = """rl_ban(%(set)s, jsonb_build_object('ip',
    network(set_masklen('0.0.0.0'::inet + n * 2246822519 %% 4294967296, 22 + (n %% 11)::int))))"""
FEW_DENIED = "SELECT denied BETWEEN 1 AND allowed / 50 FROM rate_limit.calls"


def add_overrides(conn: Conn, count: int, rule_set: str = "bench") -> None:
    """One for each of so many keys, and as many banned networks."""
    calls = f"count({OVERRIDE.format(id='n')}), count({BAN})"
    conn.execute(f"SELECT {calls} FROM generate_series(1::bigint, {count}) n", {"set": rule_set})
    conn.execute("VACUUM rate_limit.overrides")


@contextmanager
def adding(db: Database, rule_set: str) -> Iterator[None]:
    stop, conn = threading.Event(), db.connect()

    def add() -> None:
        while not stop.wait(1 / ADDED_A_SECOND):
            conn.execute(f"SELECT {OVERRIDE.format(id=time.time_ns())}", {"set": rule_set})

    thread = threading.Thread(target=add)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _calls(label: str, rule_set: str | None) -> Pgbench:
    """`rule_set` is the one that has the overrides."""

    def set_up(conn: Conn) -> None:
        filled(ROOMY.rule(), KEYS, 100)(conn)
        conn.define("other", [MANY.rule()])
        if rule_set:
            add_overrides(conn, KEYS, rule_set)

    check = FEW_DENIED if rule_set == "bench" else NONE_DENIED
    case = Pgbench(label, SCRIPT, set_up, check, lead_in=1, stretch=WHOLE_CYCLE)
    return replace(case, beside=partial(adding, rule_set=rule_set)) if rule_set else case


many = _calls("rl_allow, 100,000 overrides and 100,000 networks", "bench")
elsewhere = _calls("rl_allow, all overrides in another set", "other")
none = _calls("rl_allow, the same context and no override", None)
none_anywhere = _calls("rl_allow, no override in any set", None)


def backends() -> Iterator[Row]:
    def measure(server: Server, count: int) -> tuple[float, int]:
        """The time of a new connection's first call, and a backend's size after many."""
        db = server.create_database()
        conn = db.connect()
        conn.define("bench", [MANY.rule()])
        add_overrides(conn, count)
        times = []
        for n in range(CONNECTIONS):
            with db.connect() as new:
                times.append(processor_seconds(new, f"SELECT {CALL.format(id=f'{n}::bigint')}"))
        caller = db.connect()
        ids = f"(SELECT generate_series(1::bigint, {KEYS}) AS n) ids"
        caller.execute(f"SELECT count(rl_peek('bench', {CONTEXT.format(id='n')})) FROM {ids}")
        return statistics.median(times), private_kb(caller)

    with Server() as server:
        (bare, _), (_, small), (first, large) = (measure(server, n) for n in (0, 100, KEYS))
    yield row("A first call with 100,000 overrides and networks, over none", first / bare, 2)
    yield row("A backend's growth, from 100 to 100,000 of them", max(large - small, 0), 1024, " kB")
