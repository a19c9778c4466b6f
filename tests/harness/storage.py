"""What has been saved, and the workers that save it."""

from .checks import eventually
from .client import Conn, Database

TABLES = ["unlogged", "logged"]
STORAGES = [*TABLES, "memory"]


def stored(conn: Conn, table: str) -> int:
    return int(conn.one(f"SELECT count(*) FROM rate_limit.{table}_counters"))


def journaled(conn: Conn) -> int:
    return int(conn.one("SELECT count(*) FROM rate_limit.journal"))


def durable(conn: Conn) -> list[tuple[str, str, str]]:
    """The rule set, rule and key of each counter that has a logged row or a journal record."""
    return conn.rows("""SELECT rule_set, rule, key FROM rate_limit.logged_counters
                        UNION SELECT rule_set, rule, key FROM rate_limit.journal
                        ORDER BY 1, 2, 3""")


def wait_until_saved(conn: Conn) -> None:
    """Until every counter equals its row."""
    eventually(lambda: conn.one("SELECT unsaved + journal_rows = 0 FROM rate_limit.health"))


def stall(database: Database) -> Conn:
    """Keeps logged counters from being saved, until it commits. Records still arrive."""
    conn = database.connect()
    conn.execute("BEGIN; LOCK rate_limit.logged_counters IN SHARE MODE")
    return conn


def workers(conn: Conn) -> int:
    sql = """SELECT count(*) FROM pg_stat_activity
             WHERE backend_type = 'rate_limit worker' AND datname = current_database()"""
    return int(conn.one(sql))
