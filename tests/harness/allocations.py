"""A table of members, which the rule set "r" limits by account."""

from typing import Any

from .client import Conn
from .rules import Json, rule

ACTIVE = "$.deleted_at == null"
COLUMNS = (
    "id bigserial, account int, bytes int DEFAULT 1, deleted_at timestamptz, team int DEFAULT 0"
)
MEMBERS = f"CREATE TABLE members ({COLUMNS}, PRIMARY KEY (id))"
#: The second partition has its columns in another order.
PARTITIONED_MEMBERS = f"""
    CREATE TABLE members ({COLUMNS}, PRIMARY KEY (id, team)) PARTITION BY LIST (team);
    CREATE TABLE team_0 PARTITION OF members FOR VALUES IN (0);
    CREATE TABLE team_1 (team int NOT NULL, deleted_at timestamptz, gone text, bytes int,
                         account int, id bigint NOT NULL);
    ALTER TABLE team_1 DROP gone;
    ALTER TABLE members ATTACH PARTITION team_1 FOR VALUES IN (1)"""
PLAN_OF = """
    CREATE TABLE accounts (id int PRIMARY KEY, seats int);
    CREATE FUNCTION plan_of(members) RETURNS jsonb LANGUAGE sql STABLE AS $$
        SELECT jsonb_build_object('seats', seats) FROM public.accounts WHERE id = $1.account $$"""
WAITING = "SELECT wait_event_type = 'Lock' FROM pg_stat_activity WHERE pid = %s"


def allocation(limit: Any) -> Json:
    return {"algorithm": "allocation", "limit": limit}


def seats(limit: Any = 3, **fields: Any) -> Json:
    """Each member that is not soft-deleted holds its `bytes`."""
    defaults = {"key": "{account}", "when": ACTIVE, "cost": "$.bytes"}
    return rule(allocation(limit), **(defaults | fields))


def track(conn: Conn, limit: Any = 3, table: str = MEMBERS, **fields: Any) -> None:
    conn.execute(table)
    conn.define("r", [seats(limit, **fields)])
    conn.one("SELECT rl_track('r', 'members')")


def join(conn: Conn, account: int, count: int = 1) -> None:
    sql = "INSERT INTO members (account) SELECT %s FROM generate_series(1, %s::int)"
    conn.one(sql, account, count)


def assert_usage_equals_rows(conn: Conn) -> dict[int, int]:
    """By the view first, which reads the tables, and then by calls. Returns it by account."""
    held = dict(
        conn.rows("""SELECT account, sum(bytes) FROM members WHERE deleted_at IS NULL
                     GROUP BY 1 HAVING sum(bytes) > 0""")
    )
    shown = "SELECT key::int, used FROM rate_limit.usage WHERE rule = 'n' AND used > 0"
    assert dict(conn.rows(shown)) == held
    for account, amount in held.items():
        context = {"account": account, "bytes": 0, "seats": 0}
        assert conn.peek("r", context)["rules"][0]["used"] == amount, account
    return held
