"""The time of every function and view, as a multiple of `rl_consume`'s, to find the worst gap.

Each is called many times in one statement, and through pgbench, on a small and on a large rule set
and context.
"""

import json
import re
from collections.abc import Iterator

from harness import Conn, Database, Server

from .bounds import BUCKET, LOG, PLENTY, WINDOW, Row, processor_seconds

TIMES = 2000
#: How many rules there are, and how many further members each context has.
SMALL, LARGE = (1, 2), (8, 40)
MONTHLY = {"algorithm": "quota", "limit": PLENTY, "period": "1 month"}
USAGE = {"model": "m", "usage": {"prompt_tokens": 900, "completion_tokens": 100}}

#: `c` is a context, `d` a decision, `t` a reservation and `u` an LLM's response.
CALLS = [
    *(f"rl_{name}('r', c)" for name in ("consume", "allow", "enforce", "peek", "wait", "charge")),
    *(f"rl_{name}('r', c)" for name in ("reserve", "enforce_request", "explain", "refund")),
    "rl_batch(jsonb_build_array(jsonb_build_object('rule_set', 'r', 'context', c)))",
    "rl_extend(t, '1 hour')",
    "rl_settle(t, cost => 1)",
    "rl_request()",
    "rl_headers(d)",
    "rl_llm_usage(u)",
    """rl_llm_cost('m', n, '{"m": 2}')""",
    "rl_credit('r', c, 1, '0')",
    "(SELECT count(*) FROM rl_usage('r', c))",
    "(SELECT count(*) FROM rl_key_usage('r', n::text))",
    "(SELECT count(*) FROM rl_history('r', c))",
    "rl_block('r', c, '1s', '0')::text",
    "rl_reset('r', c)",
    "rl_override('r', jsonb_build_object('id', n), 2)::text",
    "rl_lift('r', jsonb_build_object('id', n))",
]
#: These are read whole, so their time is for each of the keys that there are.
VIEWS = [f"rate_limit.{it}" for it in ("usage", "calls", "stats", "events", "memory", "health")]
STATEMENTS = {
    "rl_guard": "INSERT INTO guarded SELECT n",
    **{call: f"SELECT count({call})" for call in CALLS},
}


def _set_up(conn: Conn, rules: int, members: int) -> None:
    policies = [MONTHLY, BUCKET, WINDOW, LOG]
    each = [{"name": str(n), "key": "{id}", "policy": policies[n % 4]} for n in range(rules)]
    conn.define("r", each)
    rest = {f"member {n}": "some text" for n in range(members)}
    headers = f"request.headers = '{json.dumps(rest)}'"
    conn.execute(f"SET {headers}; ALTER DATABASE {conn.info.dbname} SET {headers}")
    conn.execute("""
        CREATE TABLE calls (n int PRIMARY KEY, c jsonb, d jsonb, t text, u jsonb);
        CREATE TABLE guarded (id int);
        CREATE TRIGGER guard AFTER INSERT ON guarded FOR EACH ROW EXECUTE FUNCTION rl_guard('r')""")
    conn.execute(
        """INSERT INTO calls SELECT n, c, d, d ->> 'reservation', %s
           FROM generate_series(1, %s::int) n, jsonb_concat(%s, jsonb_build_object('id', n)) c,
                rl_reserve('r', c, 2) d""",
        [json.dumps(rest | USAGE), TIMES, json.dumps(rest)],
    )


def _in_one_statement(db: Database) -> dict[str, float]:
    conn = db.connect()
    conn.execute(f"{STATEMENTS[CALLS[0]]} FROM calls")  # The first calls map shared memory.
    queries = {view: f"SELECT count(*) FROM {view}" for view in VIEWS}
    queries |= {name: f"{statement} FROM calls" for name, statement in STATEMENTS.items()}
    return {name: processor_seconds(conn, query) for name, query in queries.items()}


def _through_pgbench(db: Database) -> dict[str, float]:
    def latency(statement: str, times: int = TIMES) -> float:
        options = ["--no-vacuum", "--protocol=prepared", "--file=-", "--define=n=0"]
        script = f"\\set n :n + 1\n{statement};"
        output = db.run("pgbench", *options, f"--transactions={times}", stdin=script)
        return 1 / float(re.findall(r"tps = ([\d.]+)", output)[0])

    times = {view: latency(f"SELECT count(*) FROM {view}", 10) / TIMES for view in VIEWS}
    return times | {
        name: latency(f"{it} FROM calls WHERE n = :n") for name, it in STATEMENTS.items()
    }


def functions() -> Iterator[Row]:
    runs = []
    for measure in (_in_one_statement, _through_pgbench):
        for size in (SMALL, LARGE):
            with Server() as server:
                db = server.create_database()
                _set_up(db.connect(), *size)
                runs.append(measure(db))
    for name in runs[0]:
        a, b, c, d = (f"{times[name] / times[CALLS[0]]:.1f}" for times in runs)
        yield f"`{name}`, small and large", f"{a} and {b}; through pgbench {c} and {d}", "", ""
