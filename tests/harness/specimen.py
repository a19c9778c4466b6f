"""A database with one of everything that is stored, and questions about it."""

from typing import Any

from .client import Conn

HOUR = "1 hour"
POLICIES: dict[str, dict[str, Any]] = {
    "fixed_window": {"limit": 10, "window": HOUR},
    "sliding_window": {"limit": 10, "window": HOUR},
    "sliding_window_counter": {"limit": 10, "window": HOUR, "slices": 4},
    "token_bucket": {"capacity": 10, "refill_rate": 3, "per": HOUR},
    "leaky_bucket": {"capacity": 10, "leak_rate": 3, "per": HOUR},
    "shaping_leaky_bucket": {"capacity": 10, "leak_rate": 3, "per": HOUR},
    "gcra": {"burst": 10, "interval": "20 min"},
    "quota": {"limit": 10, "period": "1 month", "time_zone": "Europe/Oslo"},
}
USER = """'{"user": "ann"}'"""


def define(conn: Conn, rule_set: str, policy: dict[str, Any], **fields: Any) -> None:
    rule = {"name": rule_set, "key": "user:{user}", "storage": "logged", "policy": policy}
    conn.define(rule_set, [{**rule, **fields}])


def peek(rule_set: str, cost: int) -> str:
    keys = ("allowed", "reason", "remaining", "reset_at", "available_at")
    fields = ", ".join(f"d->'{key}'" for key in keys)
    return f"SELECT jsonb_build_array({fields}) FROM rl_peek('{rule_set}', {USER}, {cost}) AS d"


def populate(conn: Conn) -> list[tuple[int, str]]:
    """Stores one of everything, and returns what to ask about it: (seconds after T0, query)."""
    questions = []
    for algorithm, parameters in POLICIES.items():
        define(conn, algorithm, {"algorithm": algorithm, **parameters})
        for seconds, cost in [(10, 3), (1000, 2.5), (2000, 1)]:
            conn.at(seconds)
            assert conn.consume(algorithm, {"user": "ann"}, cost)["allowed"]
        questions += [(seconds, peek(algorithm, 7)) for seconds in (2100, 4000)]

    define(conn, "for_ever", {"algorithm": "quota", "limit": 10})
    assert conn.allow("for_ever", {"user": "ann"}, 4)
    define(conn, "blocked", {"algorithm": "quota", "limit": 10}, block_for=HOUR)
    conn.execute(f"SELECT rl_block('blocked', {USER}, '2 hours', 'blocked')")
    conn.define("including", [{"include": "fixed_window"}])
    questions += [(2100, peek(rule_set, 1)) for rule_set in ("for_ever", "blocked", "including")]

    conn.execute("CREATE ROLE app; SELECT rl_grant('quota', 'app', manage => true)")
    questions.append((2100, "SELECT to_jsonb(g) FROM rate_limit.grants AS g"))

    # A reservation remembers its charge in a different way for each kind of counter.
    budget = [
        {"name": name, "key": "{user}", "storage": "logged", "policy": {"algorithm": name, **rest}}
        for name, rest in POLICIES.items()
    ]
    conn.define("budget", budget)
    reserve = f"SELECT rl_reserve('budget', {USER}, 6, id => 'job-1')->>'reservation'"
    token = conn.one(reserve)
    left = "jsonb_path_query_array({}, '$.rules[*].remaining')"
    return [
        *questions,
        (2100, reserve),
        (2100, f"SELECT rl_settle('{token}', cost => 2)->>'status'"),
        (2100, "SELECT " + left.format(f"rl_peek('budget', {USER}, 0)")),
    ]


def populate_terms(conn: Conn) -> list[tuple[int, str]]:
    """The same for what 0.1.0 could not store: overrides, credit, history, slots and renames."""
    conn.at(2000)
    define(conn, "scaled", {"algorithm": "quota", "limit": 10})
    define(
        conn, "metered", {"algorithm": "quota", "limit": 10, "period": "1 day", "keep": "1 year"}
    )
    define(conn, "slots", {"algorithm": "concurrency", "limit": 3})
    define(conn, "former", {"algorithm": "quota", "limit": 10})
    conn.execute(f"""
        SELECT rl_override('scaled', {USER}, factor => 3);
        SELECT rl_ban('scaled', '{{"ip": "192.0.2.0/24"}}');
        SELECT rl_credit('metered', {USER}, 50, 'metered', id => 'payment-1');
        SELECT rl_consume('metered', {USER}, 55);
        SELECT rl_reserve('slots', {USER}, 2, ttl => '1 hour');
        SELECT rl_consume('former', {USER}, 5);
        SELECT rl_clear('former');
        SELECT rl_consume('former', {USER}, 2);
        SELECT rl_rename('former', 'renamed')""")
    rule_sets = ("scaled", "metered", "slots", "renamed")
    return [
        *((seconds, peek(name, 2)) for name in rule_sets for seconds in (2100, 90_000)),
        (2100, """SELECT rl_peek('scaled', '{"user": "bob", "ip": "192.0.2.9"}')->'reason'"""),
        (2100, f"SELECT rl_credit('metered', {USER}, 50, 'metered', id => 'payment-1')"),
        (90_000, f"SELECT jsonb_agg(ARRAY[used, credit_used]) FROM rl_history('metered', {USER})"),
    ]


def populate_accounts(conn: Conn) -> list[tuple[int, str]]:
    """The same for what 0.2.0 could not store: overage, rollover, events' ids and allocations."""
    quota = {"algorithm": "quota", "limit": 10, "period": "1 day", "keep": "1 year"}
    define(conn, "billed", {**quota, "overage": 20, "rollover": 2})
    define(conn, "seats", {"algorithm": "allocation", "limit": 3})
    conn.at(2000 - 86_400)
    assert conn.allow("billed", {"user": "ann"}, 6)
    conn.at(2000)
    event = f"SELECT rl_charge('billed', {USER}, 17, id => 'event-1')->'repeat'"
    conn.execute(f"""
        SELECT rl_credit('billed', {USER}, 5, 'billed', id => 'payment-1', note => 'by card');
        {event};
        SELECT rl_revoke_credit('billed', {USER}, 'billed', 'payment-1');
        CREATE TABLE public.members ("user" text);
        INSERT INTO public.members VALUES ('ann');
        SELECT rl_track('seats', 'public.members');
        INSERT INTO public.members VALUES ('ann'), ('ann')""")
    token = conn.one(f"SELECT rl_reserve('billed', {USER}, 8, ttl => '1 hour')->>'reservation'")
    bills = f"SELECT jsonb_agg(ARRAY[used, credit_used, overage]) FROM rl_history('billed', {USER})"
    credits = "jsonb_agg(jsonb_build_array(id, amount, remaining, note))"
    seats = f"SELECT to_jsonb(used) FROM rl_usage('seats', {USER})"
    return [
        (2100, bills),
        (2100, f"SELECT {credits} FROM rl_credits('billed', {USER})"),
        (2100, event),
        (2100, f"SELECT rl_settle('{token}', cost => 2)->>'status'"),
        (2100, bills),
        (2100, f"SELECT rl_refund('billed', {USER}, id => 'event-1') IS NOT NULL"),
        (2100, bills),
        (180_000, peek("billed", 2)),
        (2100, seats),
        (2100, "WITH gone AS (DELETE FROM public.members RETURNING 1) SELECT count(*) FROM gone"),
        (2100, seats),
    ]
