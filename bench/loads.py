"""The loads: what users do, each beside the usual way to do it without the extension."""

import json
from dataclasses import replace

from .sides import BASELINES, Command, Load, Native, Package, Side

PLENTY = 10**9
MANY_KEYS = 100_000
DEPTH = 32
BULK_ROWS = 10_000
NONE_DENIED = "SELECT sum(allowed) > 0 AND sum(denied) = 0 FROM rate_limit.stats"


def rule(name: str, key: str, algorithm: str, **policy: object) -> dict[str, object]:
    return {"name": name, "key": key, "policy": {"algorithm": algorithm, **policy}}


def define(*rules: dict[str, object], counts: str = "commits") -> str:
    document = json.dumps([{**each, "counts": counts} for each in rules])
    return f"SELECT rl_define('bench', '{document}');"


def ours(driver: Native | Package, set_up: str) -> Side:
    return Side("rate_limit", driver, set_up, check=NONE_DENIED)


def on_redis(label: str, driver: Native | Package, set_up: str = "") -> Side:
    return Side(label, driver, set_up, uses_redis=True)


# Four rules on a request, as in four_rules.lua. We also choose the plan's limit and the route's
# cost from the context, which the script leaves to its caller.
PLAN = {"algorithm": "sliding_window", "window": "1 minute"}
FOUR_RULES = define(
    rule("global", "global", "fixed_window", limit=PLENTY, window=1),
    rule("ip", "ip:{ip|ip}", "fixed_window", limit=PLENTY, window=5),
    {
        "name": "plan",
        "key": "acc:{user.id}",
        "policy": [{"when": '$.user.plan == "pro"', **PLAN, "limit": PLENTY}, {**PLAN, "limit": 1}],
    },
    rule("costly", "acc:{user.id}", "token_bucket", capacity=PLENTY, per=300)
    | {"cost": [{"when": '$.path like_regex "export"', "cost": 10}, {"cost": 1}]},
    counts="attempts",
)
FOUR_RULES_LUA = Command.script("four_rules.lua", f"{PLENTY} 10 {PLENTY}", reply_lines=6)

WINDOW = define(rule("window", "{id}", "fixed_window", limit=PLENTY, window=300), counts="attempts")
INCREX = Command(f"INCREX {{}} BYINT 1 UBOUND {PLENTY} EX 300 ENX", reply_lines=3)

TABLES = """
    CREATE TABLE accounts (id int PRIMARY KEY, name text);
    INSERT INTO accounts SELECT id, 'account ' || id FROM generate_series(0, $keys - 1) AS id;
    CREATE TABLE orders (id bigserial PRIMARY KEY, account int, body text);"""
READ = "SELECT name FROM accounts WHERE id = $2"
LIMITED_READ = (
    "SELECT decision, name FROM rl_enforce('bench', $1) decision LEFT JOIN accounts ON id = $2"
)
INSERT = "INSERT INTO orders (account, body) VALUES ($2, 'text') RETURNING id"
ALLOW = "SELECT rl_allow('bench', $1)"
BATCH = "SELECT rl_batch_text($1, brief => true)"
GUARD = """CREATE TRIGGER limited AFTER INSERT ON orders
           FOR EACH ROW EXECUTE FUNCTION rl_guard('bench');"""
MONTHLY = define(rule("monthly", "{account}", "quota", limit=PLENTY, period="1 month"))


def request(key: int) -> object:
    ip = f"10.0.{key // 100}.{key % 100}"
    return {"ip": ip, "path": "/v1/export", "user": {"id": key, "plan": "pro"}}


def four_rules(title: str, sql: str, label: str, then: str = "", depth: int = 1) -> Load:
    return Load(
        title,
        ours(Native(sql, context=request, depth=depth), TABLES + FOUR_RULES),
        on_redis(label, Native(then, FOUR_RULES_LUA, lambda _: None, depth), TABLES),
        calls=depth,
    )


# A bucket is large enough never to deny, and refills within ten minutes, so that its default
# storage is unlogged. It starts well drawn down, so that every key has state to store.
REFILL_SECONDS = 500


def bucket(capacity: int, key: str = "{id}") -> str:
    return f"""{define(rule("bucket", key, "token_bucket", capacity=capacity, per=REFILL_SECONDS))}
        SELECT count(rl_allow('bench', jsonb_build_object('id', n, 'account', n), {capacity // 5}))
        FROM generate_series(0, $keys - 1) AS n;"""


def against_upsert(title: str, keys: int, capacity: int) -> Load:
    call = f"upsert_bucket({{}}::text, {capacity}, {capacity / REFILL_SECONDS})"
    set_up = f"""{(BASELINES / "upsert_bucket.sql").read_text()}
        SELECT count({call.format("n")}) FROM generate_series(0, $keys - 1) AS n"""
    driver = Native(f"SELECT {call.format('$2')}", context=lambda _: None)
    check = "SELECT min(tokens) >= 1 FROM upsert_buckets"
    peer = Side("An upsert in SQL", driver, set_up, check=check)
    return Load(title, ours(Native(ALLOW), bucket(capacity)), peer, keys=keys)


def guarded(title: str, sql: str, rules: str) -> Load:
    peer = Side("No limiter", Native(sql), TABLES)
    return Load(title, ours(Native(sql), TABLES + rules + GUARD), peer)


QUOTA = replace(guarded("An INSERT under a monthly quota", INSERT, MONTHLY), clients=32)
RELAYED = replace(QUOTA.ours, set_up=TABLES + GUARD, limiter_set_up=MONTHLY)

# Each key has used its allowance, so every call is paid from credit, and goes into the history.
ROLLING = {"limit": 10, "period": "1 month", "keep": "1 year", "rollover": 1}
ACCOUNT = f"""
    {define(rule("monthly", "{account}", "quota", **ROLLING))}
    SELECT count(rl_credit('bench', context, {PLENTY}, 'monthly')),
           count(rl_charge('bench', context, 10))
    FROM generate_series(0, $keys - 1) AS n, jsonb_build_object('account', n) AS context;"""
WITH_ACCOUNT = Load(
    "The INSERT under a quota with credit, history and rollover",
    ours(Native(INSERT), TABLES + ACCOUNT + GUARD),
    replace(QUOTA.ours, label="A plain quota"),
    clients=32,
)

# One tenant, who starts with 10,000 rows. Each side looks the tenant's limit up for each row.
SEATS = f"""
    CREATE TABLE accounts (id int PRIMARY KEY, seats int, used int);
    INSERT INTO accounts VALUES (0, {PLENTY}, 10000);
    CREATE TABLE members (id bigserial PRIMARY KEY, account int, body text);
    CREATE INDEX ON members (account);
    INSERT INTO members (account) SELECT 0 FROM generate_series(1, 10000);"""
JOIN = Native("INSERT INTO members (account, body) VALUES ($2, 'text')", context=lambda _: None)
TRACKED = f"""{define(rule("seats", "{account}", "allocation", limit="$.seats"))}
    CREATE FUNCTION plan_of(member members) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$ BEGIN
      RETURN (SELECT jsonb_build_object('seats', seats) FROM accounts WHERE id = member.account);
    END $$;
    SELECT rl_track('bench', 'members', 'plan_of');"""
LOCK_AND_COUNT = """
    SELECT seats INTO most FROM accounts WHERE id = NEW.account FOR NO KEY UPDATE;
    SELECT count(*) INTO taken FROM members WHERE account = NEW.account;"""
COUNTER_ROW = """
    UPDATE accounts SET used = used + 1 WHERE id = NEW.account
    RETURNING seats, used INTO most, taken;"""


def against_trigger(label: str, body: str) -> Load:
    trigger = f"""
        CREATE FUNCTION check_seats() RETURNS trigger LANGUAGE plpgsql AS $$
        DECLARE most int; taken int;
        BEGIN {body} IF taken > most THEN RAISE 'no seat is free'; END IF; RETURN NULL; END $$;
        CREATE TRIGGER limited AFTER INSERT ON members
            FOR EACH ROW EXECUTE FUNCTION check_seats();"""
    peer = Side(label, JOIN, SEATS + trigger)
    title = "An INSERT under one tenant's seat limit"
    return Load(title, ours(JOIN, SEATS + TRACKED), peer, clients=32, keys=1)


SQL_LOADS = {
    "read": four_rules("Four rules and a read", LIMITED_READ, "Redis, then the read", READ),
    "write": four_rules(
        "Four rules and an INSERT",
        f"{INSERT}, rl_enforce('bench', $1)",
        "Redis, then the INSERT",
        INSERT,
    ),
    "four": four_rules("Four rules alone", "SELECT rl_consume('bench', $1)", "Redis, in Lua"),
    "one": Load(
        "One rule alone",
        ours(Native(ALLOW), WINDOW),
        on_redis("Redis's INCREX", Native(redis=INCREX)),
    ),
    "batch": four_rules("Four rules, 32 calls at a time", BATCH, "Redis, pipelined", depth=DEPTH),
    "hot": against_upsert("A token bucket, one key", 1, 10_000_000),
    "many": against_upsert("A token bucket, 100,000 keys", MANY_KEYS, 1000),
    "quota": QUOTA,
    "account": WITH_ACCOUNT,
    "standby": replace(QUOTA, title="The INSERT with a standby 20 ms away", standby=True),
    "hosted": replace(QUOTA, title="The INSERT through the relay", ours=RELAYED),
    "seats": against_trigger("A trigger that locks and counts", LOCK_AND_COUNT),
    "seats-counter": against_trigger("A trigger on a counter row", COUNTER_ROW),
}


def package(title: str, driver: Package, peer: Side, clients: int) -> Load:
    return Load(title, ours(driver, WINDOW), peer, clients)


NODE = Package("node", "ours")
ASYNC, SYNC = Package("python", "async-ours"), Package("python", "ours")
FLEXIBLE_REDIS = on_redis("rate-limiter-flexible, Redis", Package("node", "redis"))
FLEXIBLE_POSTGRES = Side("rate-limiter-flexible, Postgres", Package("node", "postgres"))
ASYNC_HIT = on_redis("limits, Redis", Package("python", "async-hit"))
HIT = on_redis("limits, Redis", Package("python", "hit"))
HIT_AND_STATS = on_redis("limits, Redis, with headers", Package("python", "hit-and-stats"))

CLIENT_LOADS = {
    "node": package("Node", NODE, FLEXIBLE_REDIS, 64),
    "node-1": package("Node, one call at a time", NODE, FLEXIBLE_REDIS, 1),
    "node-postgres": package("Node", NODE, FLEXIBLE_POSTGRES, 64),
    "node-hot": replace(package("Node, one key", NODE, FLEXIBLE_POSTGRES, 64), keys=1),
    "async": package("Async Python", ASYNC, ASYNC_HIT, 64),
    "async-1": package("Async Python, one call at a time", ASYNC, ASYNC_HIT, 1),
    "sync": package("Sync Python", SYNC, HIT, 1),
    "sync-headers": package("Sync Python", SYNC, HIT_AND_STATS, 1),
}


def overrides(count: int) -> str:
    """An override for each of so many keys, and as many banned networks from /22 to /32."""
    return f"""
        SELECT count(rl_override('bench', jsonb_build_object('id', n), factor => 2)),
               count(rl_ban('bench', jsonb_build_object('ip', network(set_masklen(
                   '0.0.0.0'::inet + n * 2246822519 % 4294967296, 22 + (n % 11)::int)))))
        FROM generate_series(0::bigint, {count} - 1) AS n;"""


def scattered(key: int) -> object:
    """Multiplying by a large odd number scatters the keys over all IPv4 addresses."""
    return {"id": key, "ip": ".".join(map(str, (key * 2654435761 % 2**32).to_bytes(4)))}


NO_OVERRIDES = replace(ours(Native(ALLOW, context=scattered), bucket(1000)), label="No overrides")
BULK_INSERT = f"""INSERT INTO orders (account, body)
    SELECT ($2 + n * 7) % {MANY_KEYS}, 'text' FROM generate_series(1, {BULK_ROWS}) AS n"""
SPEND = Native(ALLOW, context=lambda key: {"account": key})
TOKEN_BUCKET_LUA = Command.script("token_bucket.lua", f"1000 {1000 / REFILL_SECONDS}", 1)

#: These run only when they are named.
EXTRA_LOADS = {
    "node-plain": package(
        "Node, one call at a time",
        NODE,
        replace(ours(Package("node", "plain"), WINDOW), label="node-postgres"),
        1,
    ),
    "overrides": Load(
        "100,000 overrides and 100,000 banned networks, and one more in each turn",
        Side(
            "rate_limit",
            NO_OVERRIDES.driver,
            NO_OVERRIDES.set_up + overrides(MANY_KEYS),
            before_turn="SELECT rl_override('bench', jsonb_build_object('id', now()), factor => 2)",
            check="SELECT denied BETWEEN 1 AND allowed / 50 FROM rate_limit.calls",
        ),
        NO_OVERRIDES,
        keys=MANY_KEYS,
    ),
    "bulk": replace(
        guarded("A guarded INSERT of 10,000 rows", BULK_INSERT, bucket(1000, "{account}")),
        clients=1,
        keys=MANY_KEYS,
        calls=BULK_ROWS,
    ),
    "account-alone": Load(
        "A quota with credit, history and rollover, alone",
        ours(SPEND, ACCOUNT),
        replace(ours(SPEND, MONTHLY), label="A plain quota"),
    ),
    "batch-one": Load(
        "A token bucket, 100,000 keys, 32 calls at a time",
        ours(Native(BATCH, depth=DEPTH), bucket(1000)),
        on_redis("Redis, pipelined", Native(redis=TOKEN_BUCKET_LUA, depth=DEPTH)),
        keys=MANY_KEYS,
        calls=DEPTH,
    ),
    "async-driver": package(
        "Async Python, one call at a time",
        ASYNC,
        Side("The same query through psycopg", Package("python", "async-psycopg"), WINDOW),
        clients=1,
    ),
}
