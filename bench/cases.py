"""Each thing that is measured: its rules, its starting state and its pgbench script."""

from dataclasses import dataclass, replace

from harness import ROOT, Conn, eventually

from .postgres import Pgbench, Statement, Step
from .redis import Redis
from .sample import Footprint

Rule = dict[str, object]

KEYS = 100_000
MILLION = 1_000_000
USERS = 10_000
FILL_BATCH = 10_000
#: A run of this many times the default --seconds spans one ten-second cycle of the worker.
WHOLE_CYCLE = 5


@dataclass(frozen=True)
class Bucket:
    capacity: int
    seconds_to_refill: int

    @property
    def rate(self) -> float:
        return self.capacity / self.seconds_to_refill

    def in_redis(self, label: str, keys: int) -> Redis:
        return Redis(label, keys, f"{self.capacity} {self.rate}", "token_bucket.lua", "pexpire")

    def rule(self, key: str = "user:{id}", **fields: str) -> Rule:
        per = self.seconds_to_refill
        policy = {"algorithm": "token_bucket", "capacity": self.capacity, "per": per}
        return {"name": "bucket", "key": key, "policy": policy, **fields}


# Each bucket refills more slowly than it is called, so that its state has to be stored; is large
# enough never to deny; and refills within ten minutes, so that its default storage is unlogged.
MANY = Bucket(60, 300)
HOT = Bucket(5_000_000, 500)
SLOW = Bucket(30_000, 300)

NONE_DENIED = "SELECT sum(allowed) > 0 AND sum(denied) = 0 FROM rate_limit.stats"
ALLOW = "SELECT rl_allow('bench', jsonb_build_object('id', :id::int));"
ALLOW_GLOBAL = "SELECT rl_allow('bench');"


def pick(keys: int) -> str:
    return f"\\set id random(1, {keys})\n"


def define(*rules: Rule) -> Step:
    return lambda conn: conn.define("bench", list(rules))


def filled(rule: Rule, keys: int, cost: int) -> Step:
    """Charges every key, enough for it to stay live, and waits until the rows are written."""

    def set_up(conn: Conn) -> None:
        conn.define("bench", [rule])
        for first in range(1, keys, FILL_BATCH):
            conn.one(
                "SELECT count(rl_allow('bench', jsonb_build_object('id', id), %s))"
                " FROM generate_series(%s::int, %s::int) AS id",
                *(cost, first, first + FILL_BATCH - 1),
            )
        if rule.get("storage") != "memory":
            table = f"rate_limit.{rule.get('storage', 'unlogged')}_counters"
            count = f"SELECT (SELECT count(*) FROM {table}) FROM pg_sleep(0.1)"
            eventually(lambda: conn.one(count) == keys, timeout=120)

    return set_up


def _footprint(conn: Conn) -> Footprint:
    ((keys, memory, disk),) = conn.rows("""
        SELECT keys, (SELECT used_bytes::float8 / counters FROM rate_limit.memory),
               pg_total_relation_size('rate_limit.unlogged_counters')::float8 / keys
        FROM (SELECT count(*) AS keys FROM rate_limit.unlogged_counters) AS live""")
    return Footprint(keys, memory, disk)


def _upsert(label: str, keys: int, bucket: Bucket, *, logged: bool = False) -> Pgbench:
    def call(key: str) -> str:
        return f"upsert_bucket('user:' || {key}, {bucket.capacity}, {bucket.rate})"

    def set_up(conn: Conn) -> None:
        conn.execute((ROOT / "bench/baselines/upsert_bucket.sql").read_text())
        if logged:
            conn.execute("ALTER TABLE upsert_buckets SET LOGGED")
        conn.execute(f"SELECT count({call('id')}) FROM generate_series(1, {keys}) AS id")
        conn.execute("VACUUM ANALYZE upsert_buckets")

    script = f"{pick(keys)}SELECT {call(':id')};"
    return Pgbench(label, script, set_up, "SELECT min(tokens) >= 1 FROM upsert_buckets")


def _allow(label: str, keys: int, set_up: Step) -> Pgbench:
    return Pgbench(label, pick(keys) + ALLOW, set_up, NONE_DENIED)


def with_write_behind(case: Pgbench) -> Pgbench:
    return replace(case, lead_in=2, stretch=WHOLE_CYCLE)


def _open_transactions(case: Pgbench) -> Pgbench:
    script = f"BEGIN;\n{case.script}\n\\sleep 20 ms\nCOMMIT;"
    return replace(case, script=script, clients=(8,), sampling=1)


def _hot_key_under_snapshot(conn: Conn) -> None:
    conn.define("bench", [HOT.rule()])
    conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM pg_class")


def full_log(size: int, **fields: str) -> Pgbench:
    """Each client has a key and a clock that ticks once a call, so one call leaves as one enters.

    No real clock keeps a log exactly full while every call is allowed.
    """

    def call(client: str, tick: str) -> str:
        now = f"(timestamptz '2040-01-01 00:00Z' + {tick} * interval '10 ms')::text"
        return (
            f"rl_allow('bench', jsonb_build_object('id', {client}))"
            f" FROM set_config('rate_limit.now', {now}, true);"
        )

    def fill(conn: Conn, clients: int) -> None:
        conn.execute(f"""DO $$ BEGIN
            FOR client IN 0..{clients - 1} LOOP FOR tick IN {1 - size}..0 LOOP
                PERFORM {call(f"{clients} * 1000 + client", "tick")}
            END LOOP; END LOOP; END $$""")

    policy = {"algorithm": "sliding_window", "limit": size, "window": f"{size * 10} ms"}
    return Pgbench(
        f"rl_allow, full log of {size:,}",
        "\\set tick :tick + 1\n\\set id :clients * 1000 + :client_id\n"
        f"SELECT {call(':id::int', ':tick::int')}",
        define({"name": "log", "key": "user:{id}", "policy": policy, **fields}),
        NONE_DENIED,
        before_run=fill,
    )


def _insert(label: str, authors: int, bucket: Bucket | None) -> Statement:
    """With a bucket the trigger is the guard, and without one it is empty."""

    def set_up(conn: Conn) -> None:
        if bucket:
            conn.define("bench", [bucket.rule("user:{author_id}")])
        conn.execute(f"""
            CREATE TABLE comments (author_id int, body text);
            CREATE FUNCTION empty() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
            CREATE TRIGGER bench AFTER INSERT ON comments
            FOR EACH ROW EXECUTE FUNCTION {"rl_guard('bench')" if bucket else "empty()"}""")

    sql = f"INSERT INTO comments SELECT n % {authors}, 'text' FROM generate_series(1, {MILLION}) n"
    charged = f"SELECT sum(allowed) = {MILLION} FROM rate_limit.stats"
    return Statement(label, sql, set_up, charged if bucket else "SELECT true")


def window(name: str, key: str, algorithm: str, limit: int) -> Rule:
    policy = {"algorithm": algorithm, "limit": limit, "window": 60}
    return {"name": name, "key": key, "policy": policy}


select = Pgbench("bare SELECT", "SELECT 1;")
context_only = Pgbench(
    "the context alone",
    f"{pick(KEYS)}SELECT jsonb_exists(jsonb_build_object('id', :id::int), 'id');",
)

upsert_many = _upsert("upsert, 100,000 keys", KEYS, MANY)
upsert_hot = _upsert("upsert, one key", 1, HOT)
upsert_logged = replace(_upsert("upsert, logged table", KEYS, MANY, logged=True), sampling=1)
redis_many = replace(MANY.in_redis("Redis Lua, 100,000 keys", KEYS), stretch=WHOLE_CYCLE)
redis_hot = HOT.in_redis("Redis Lua, one key", 1)

many = with_write_behind(_allow("rl_allow, 100,000 keys", KEYS, filled(MANY.rule(), KEYS, 10)))
million = replace(
    with_write_behind(
        _allow("rl_allow, 1,000,000 keys", MILLION, filled(MANY.rule(), MILLION, 40))
    ),
    footprint=_footprint,
)
# Buckets refill during the others' turns too, so more has to be spent for all to stay live.
memory = replace(
    _allow("rl_allow, memory rule", KEYS, filled(MANY.rule(storage="memory"), KEYS, 30)),
    check=f"SELECT ({NONE_DENIED}) AND count(*) = {KEYS} FROM rate_limit.usage",
)
logged = replace(
    _allow("rl_allow, logged rule", KEYS, filled(MANY.rule(storage="logged"), KEYS, 10)),
    sampling=1,
)
denied = replace(
    _allow("rl_allow, denied", KEYS, filled(Bucket(1, 300).rule(), KEYS, 1)),
    check=f"SELECT sum(allowed) = {KEYS} AND sum(denied) > 0 FROM rate_limit.stats",
)

hot = _allow("rl_allow, one key", 1, define(HOT.rule()))
snapshot = replace(
    _allow("rl_allow, one key, old snapshot", 1, _hot_key_under_snapshot), lead_in=20
)

open_limited = _open_transactions(
    Pgbench("rl_allow, open 20 ms", ALLOW_GLOBAL, define(SLOW.rule("global")), NONE_DENIED)
)
open_unlimited = _open_transactions(replace(select, label="no limiter, open 20 ms"))
open_upsert = _open_transactions(_upsert("upsert, open 20 ms", 1, SLOW))

short_log = full_log(100)
long_log = full_log(10_000)

guard_one_key = _insert("rl_guard, one key", 1, HOT)
guard_many_keys = _insert("rl_guard, 100,000 keys", KEYS, MANY)
empty_trigger = _insert("empty trigger", KEYS, None)
