"""Who may do what, and who may change settings."""

import pytest

from harness import Conn, Database, raises
from harness.calls import define, left, verdicts
from harness.rules import quota, rule

USING = [
    "rl_consume('r')",
    "rl_allow('r')",
    "rl_enforce('r')",
    "rl_peek('r')",
    "rl_wait('r')",
    "rl_enforce_request('r')",
    "rl_charge('r', '{}')",
    "rl_reserve('r', '{}')",
    "rl_explain('r', '{}')",
]
MANAGING = [
    "rl_refund('r', '{}', 1, 'n')",
    "rl_block('r', '{}', '1 min', 'n')",
    "rl_reset('r', '{}', 'n')",
]
ADMINISTERING = [
    "rl_define('new', rl_export('r'))",
    """rl_define('r', '[{"name": "n", "key": "k", "policy": {"algorithm": "unlimited"}}]')""",
    "rl_export('r')",
    "rl_grant('r', 'app', true)",
    "rl_revoke('r', 'app')",
    "rl_drop('r')",
]


@pytest.fixture
def app(db: Database, conn: Conn) -> Conn:
    """A role with EXECUTE on every function, as Supabase gives, and no grant on the rule set."""
    define(conn, quota(100))
    conn.execute("""CREATE ROLE app LOGIN; GRANT ALL ON SCHEMA public TO app;
                    GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA public, rate_limit TO app""")
    return db.connect("app")


def assert_may_only(conn: Conn, permitted: list[str]) -> None:
    for call in USING + MANAGING + ADMINISTERING:
        if call in permitted:
            conn.one(f"SELECT {call}")
        else:
            with raises("42501"):
                conn.one(f"SELECT {call}")


def test_a_role_with_no_grant_can_do_nothing(conn: Conn, app: Conn) -> None:
    token = conn.one("SELECT rl_reserve('r', '{}') ->> 'reservation'")
    assert_may_only(app, [])
    for call in ("rl_settle(%s)", "rl_cancel(%s)"):
        with raises("42501"):
            app.one(f"SELECT {call}", token)
    with raises("42501"):
        app.consume("absent")
    assert left(conn) == 99


def test_a_role_with_no_grant_reaches_no_table_or_view(conn: Conn, app: Conn) -> None:
    relations = conn.rows("""SELECT oid::regclass::text, relkind = 'r' FROM pg_class
        WHERE relnamespace = 'rate_limit'::regnamespace AND relkind IN ('r', 'v')""")
    assert ("rate_limit.rules", True) in relations
    for relation, is_table in relations:
        with raises("42501"):
            app.rows(f"TABLE {relation}")
        if is_table:
            with raises("42501"):
                app.execute(f"DELETE FROM {relation}")


def test_a_grant_lets_a_role_use_one_rule_set(conn: Conn, app: Conn) -> None:
    conn.define("other", [rule(quota(1))])
    conn.one("SELECT rl_grant(rule_set => 'r', role => 'app')")
    assert_may_only(app, USING)
    for call in ("rl_settle", "rl_cancel"):
        assert app.one(f"SELECT {call}(rl_reserve('r', '{{}}') ->> 'reservation')")["status"]
    with raises("42501", "other"):
        app.consume("other")


def test_manage_is_given_and_taken_by_granting_again(conn: Conn, app: Conn) -> None:
    conn.one("SELECT rl_grant('r', 'app', manage => true)")
    assert_may_only(app, USING + MANAGING)
    conn.one("SELECT rl_grant('r', 'app')")
    assert_may_only(app, USING)


@pytest.mark.parametrize(
    "promotion",
    [
        "ALTER ROLE app SUPERUSER",
        "ALTER DATABASE {db} OWNER TO app",
        "GRANT SELECT, INSERT, UPDATE, DELETE ON rate_limit.rules TO app",
    ],
)
def test_an_administrator_may_do_everything(conn: Conn, app: Conn, promotion: str) -> None:
    assert_may_only(app, [])
    conn.execute(promotion.format(db=conn.info.dbname))
    sql = "INSERT INTO rate_limit.rules (rule_set, name, key, policy) VALUES ('own', 'n', 'k', %s)"
    app.one(sql, quota(1))
    assert app.allow("own")
    assert_may_only(app, USING + MANAGING + ADMINISTERING)


def test_an_administrator_who_loses_the_table_loses_everything(conn: Conn, app: Conn) -> None:
    conn.execute("GRANT ALL ON rate_limit.rules TO app")
    assert app.allow("r")
    conn.execute("REVOKE ALL ON rate_limit.rules FROM app")
    assert_may_only(app, [])


@pytest.mark.parametrize(
    "withdrawal",
    [
        "SELECT rl_revoke(rule_set => 'r', role => 'team')",
        "REVOKE team FROM app",
        "DROP ROLE team; CREATE ROLE team ROLE app",
        "CREATE TABLE d AS SELECT rl_export('r') d; SELECT rl_drop('r');"
        "SELECT rl_define('r', d) FROM d",
    ],
)
def test_a_member_has_a_grant_until_it_is_withdrawn(conn: Conn, app: Conn, withdrawal: str) -> None:
    conn.execute("CREATE ROLE team ROLE app; SELECT rl_grant('r', 'team')")
    define(conn, quota(5))
    assert app.allow("r")
    conn.execute(withdrawal)
    with raises("42501"):
        app.allow("r")


def test_a_grant_that_rolls_back_gives_nothing(conn: Conn, app: Conn) -> None:
    with conn.transaction(force_rollback=True):
        conn.execute("SELECT rl_grant('r', 'app'); SET LOCAL ROLE app")
        assert conn.allow("r")
    conn.execute("SET ROLE app")
    for session in (conn, app):
        with raises("42501"):
            session.allow("r")


def test_a_grant_covers_included_rules_but_not_their_set(conn: Conn, app: Conn) -> None:
    conn.define("outer", [{"include": "r"}])
    conn.one("SELECT rl_grant('outer', 'app')")
    assert app.consume("outer")["remaining"] == 99
    assert_may_only(app, [])


def test_a_security_definer_function_needs_no_grant_for_its_caller(conn: Conn, app: Conn) -> None:
    conn.execute("""CREATE FUNCTION limited() RETURNS boolean SECURITY DEFINER
                    RETURN rl_allow('r', cost => 100)""")
    assert [app.one("SELECT limited()") for _ in range(2)] == [True, False]
    assert_may_only(app, [])


def test_a_grant_needs_a_rule_set_and_a_role(conn: Conn) -> None:
    define(conn, quota(1))
    for arguments in ("'absent', 'postgres'", "'r', 'absent'"):
        with raises("42704", "absent"):
            conn.one(f"SELECT rl_grant({arguments})")


def test_settings_are_for_superusers(conn: Conn, app: Conn) -> None:
    conn.one("SELECT rl_grant('r', 'app')")
    app.peek("r")
    settings = conn.rows("SELECT name, context FROM pg_settings WHERE name ~ '^rate_limit[.]'")
    assert {"now", "max_memory", "log_events", "ip_header", "trusted_proxies"} <= {
        name.removeprefix("rate_limit.") for name, _ in settings
    }
    assert {context for _, context in settings} <= {"superuser", "sighup"}
    assert conn.one("SHOW rate_limit.max_memory") == "256MB"
    with raises("42501"):
        app.at(60)


def test_a_clock_set_before_the_library_loads_is_ignored(conn: Conn, app: Conn) -> None:
    define(conn, {"algorithm": "fixed_window", "limit": 1, "window": 60})
    conn.execute("SELECT rl_grant('r', 'app'); SELECT rl_consume('r')")
    app.at(3600)
    assert verdicts(app, 1) == [False]


def test_the_clock_is_frozen_for_one_connection_until_reset(live: Conn) -> None:
    define(live, quota(100))
    is_now = """SELECT (rl_consume('r') ->> 'available_at')::timestamptz
                BETWEEN statement_timestamp() AND clock_timestamp()"""
    with raises("22023", "rate_limit.now"):
        live.at("soon")
        live.consume("r")
    live.at(5)
    assert live.peek("r")["available_at"] == "2040-01-01T00:00:05+00:00"
    with Conn.connect(live.info.dsn, autocommit=True) as other:
        assert other.one(is_now)
    live.execute("RESET rate_limit.now")
    with live.transaction():
        live.execute("SELECT pg_sleep(0.01)")
        assert live.one(is_now)
