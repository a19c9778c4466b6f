"""rl_consume and rl_batch with the context sent as text, beside Redis and beside a ceiling.

A ceiling is the same query with the extension left out: it parses the same text, and returns a
constant answer of the same size. pgbench has no text variables, so the server puts the text
together from random numbers with format(). Both sides of a ceiling pay for that.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from harness import ROOT, Conn

from .cases import KEYS, NONE_DENIED, USERS, Bucket, define, filled, pick, window
from .postgres import Pgbench, Step
from .redis import Redis

DEPTH = 32
PLENTY = 10**9
#: Large enough for the calls of batches, and refilled within ten minutes.
ROOMY = Bucket(600, 300)
#: Every case here runs this many times as long as --seconds.
STRETCH = 2


@dataclass(frozen=True)
class Context:
    #: With {0}, {1} and so on for random numbers.
    template: str
    #: The least and the greatest of each number.
    ranges: list[tuple[int, int]]

    def sql(self, count: int, wrap: Callable[[list[str]], str]) -> tuple[str, str]:
        """pgbench's commands for `count` contexts, and an expression that parses them as jsonb."""
        ranges, width = self.ranges * count, len(self.ranges)
        commands = "".join(f"\\set n{n} random{bounds}\n" for n, bounds in enumerate(ranges))
        places = [f"%{n + 1}$s" for n in range(len(ranges))]
        texts = [self.template.format(*places[n * width :]) for n in range(count)]
        numbers = ", ".join(f":n{n}::text" for n in range(len(ranges)))
        return commands, f"format('{wrap(texts)}', {numbers})::jsonb"


ONE_OF_MANY = Context('{{"id": {0}}}', [(1, KEYS)])
#: 10,000 users, each with an address.
USER = Context(
    '{{"ip": "10.0.{0}.{1}", "user": {{"id": {0}{1}, "plan": "pro"}}, "path": "/orders"}}',
    [(100, 199), (100, 199)],
)
ROUTED = Context('{{"id": {0}, "path": "/route/57"}}', [(1, USERS)])


def define_api(conn: Conn) -> None:
    """The demo's set `api`, conditions and all, with limits that allow every call."""
    demo = (ROOT / "scripts/lib/demo.sql").read_text()
    for definition in re.findall(r"(?s)SELECT rl_define.*?;", demo):
        definition = re.sub(r'"(limit|capacity)": \d+', rf'"\1": {PLENTY}', definition)
        # As in the Redis script, the bucket refills in five minutes.
        definition = re.sub(r'"refill_rate": \d+', '"per": 300', definition)
        conn.execute(definition.replace("'api'", "'bench'"))


def _routes(numbers: range) -> Step:
    each = {n: window(str(n), "{id}", "fixed_window", PLENTY) for n in numbers}
    return define(*({**rule, "when": f'$.path == "/route/{n}"'} for n, rule in each.items()))


def _as_batch(contexts: list[str]) -> str:
    calls = (f'{{"rule_set": "bench", "context": {context}}}' for context in contexts)
    return f"[{', '.join(calls)}]"


def _with_ceiling(
    label: str, call: str, context: Context, set_up: Step, depth: int = 1
) -> tuple[Pgbench, Pgbench]:
    """`call` has {} for its jsonb argument."""
    commands, argument = context.sql(depth, _as_batch if depth > 1 else "".join)
    query = f"SELECT {call.format(argument)}"
    ours = Pgbench(label, f"{commands}{query};", set_up, NONE_DENIED, calls=depth, lead_in=1)

    def define_constant(conn: Conn) -> None:
        set_up(conn)
        answer = conn.one(re.sub(r":n\d+", "150", f"SELECT ({query})::text"))
        kind = "boolean" if answer == "true" else "jsonb"
        conn.execute(f"""CREATE FUNCTION constant(jsonb) RETURNS {kind}
                         RETURN CASE WHEN $1 IS NOT NULL THEN '{answer}'::{kind} END""")

    script = f"{commands}SELECT constant({argument});"
    ceiling = Pgbench(f"ceiling of {label}", script, define_constant, calls=depth)
    return replace(ours, stretch=STRETCH), ceiling


def _buckets_that_are_not_plain(conn: Conn) -> None:
    _BUCKETS(conn)
    conn.define("bench", [ROOMY.rule() | {"cost": 1}])


_CONSUME, _ALLOW, _BATCH = "rl_consume('bench', {})", "rl_allow('bench', {})", "rl_batch({}, true)"
_BUCKETS = filled(ROOMY.rule(), KEYS, 100)

api, api_ceiling = _with_ceiling("rl_consume, api", _CONSUME, USER, define_api)
api_batch, api_batch_ceiling = _with_ceiling("rl_batch, api", _BATCH, USER, define_api, DEPTH)
consume, consume_ceiling = _with_ceiling("rl_consume, bucket", _CONSUME, ONE_OF_MANY, _BUCKETS)
allow, allow_ceiling = _with_ceiling("rl_allow, bucket", _ALLOW, ONE_OF_MANY, _BUCKETS)
batch, batch_ceiling = _with_ceiling("rl_batch, bucket", _BATCH, ONE_OF_MANY, _BUCKETS, DEPTH)
routes, routes_ceiling = _with_ceiling("100 routes", _CONSUME, ROUTED, _routes(range(100)))
one_route, _ = _with_ceiling("one route", _CONSUME, ROUTED, _routes(range(57, 58)))

_ROWS = f"{pick(KEYS)}SELECT {{}} FROM generate_series(1, {DEPTH}) AS n;"
_ROW = f"jsonb_build_object('id', (:id::int + n * 3119) % {KEYS} + 1)"
rows = replace(
    allow,
    label="rl_allow, 32 rows",
    script=_ROWS.format(_ALLOW.format(_ROW)),
    calls=DEPTH,
)
rows_plain = replace(rows, label="32 rows, the short way")
rows_in_full = replace(rows, label="32 rows, the general way", set_up=_buckets_that_are_not_plain)
rows_ceiling = Pgbench("ceiling of 32 rows", _ROWS.format(f"{_ROW} IS NOT NULL"), calls=DEPTH)

_LIMITS = f"{PLENTY} 1 {PLENTY}"
four_rules_lua = Redis("four_rules.lua", USERS, _LIMITS, "four_rules.lua", "zadd", stretch=STRETCH)
increx = Redis("INCREX", KEYS, f"BYINT 1 UBOUND {PLENTY} EX 300 ENX", stretch=STRETCH)
_bucket_lua = replace(ROOMY.in_redis("token_bucket.lua", KEYS), stretch=STRETCH)
four_rules_lua_piped, increx_piped, bucket_lua_piped = (
    replace(case, label=f"{case.label}, 32 deep", pipeline=DEPTH)
    for case in (four_rules_lua, increx, _bucket_lua)
)
