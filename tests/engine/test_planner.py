"""The planner spares rl_allow a jsonb_build_object, and leaves its answers as they are."""

import pytest

from engine.support import define, left, quota
from harness import Conn, Database, raises

CALL = "rl_allow('r', jsonb_build_object('id', 7))"


def is_unfolded(conn: Conn, query: str) -> bool:
    return "rate_limit.allow(" in str(conn.rows(f"EXPLAIN (VERBOSE) {query}"))


def keys(conn: Conn) -> list[tuple[str, int]]:
    return conn.rows("SELECT key, used FROM rate_limit.usage WHERE rule_set = 'r' ORDER BY key")


@pytest.mark.parametrize("when", [{}, {"when": "$.id != null"}], ids=["no path", "a path"])
@pytest.mark.parametrize(
    ("members", "key", "unfolded"),
    [
        ("'id', -7::int2", "-7", True),
        ("'id', 70000", "70000", True),
        ("'id', '-9223372036854775808'::int8", "-9223372036854775808", True),
        ("'id', true", "true", True),
        ("'id', 'é\"'", 'é"', True),
        ("'id'::text, 'a'::varchar(3), 'other', NULL::int", "a", True),
        ("'id', 1, 'id', 2, 'ids', 3", "2", True),
        (f"'id', '{'A' * 32}'::uuid", "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa", True),
        ("'id', 7.50", "7.5", False),
        ("'id', 'a'::char(2)", "a ", False),
        ("'id', 1, 'ip', inet '192.0.2.1'", "1", False),
        ("left('id' || random(), 2), 1", "1", False),
        ("VARIADIC ARRAY['id', '1']", "1", False),
    ],
)
def test_a_key_is_the_one_that_the_built_context_has(
    solo: Conn, members: str, key: str, unfolded: bool, when: dict[str, str]
) -> None:
    define(solo, quota(9), key="{id}", **when)
    query = f"SELECT rl_allow('r', jsonb_build_object({members}), 2)"
    assert is_unfolded(solo, query) == unfolded
    assert solo.one(query)
    assert solo.one(query)
    assert solo.allow("r", solo.one(f"SELECT jsonb_build_object({members})"))
    assert keys(solo) == [(key, 5)]


@pytest.mark.parametrize(
    ("key", "members", "code", "message"),
    [
        ("{id}", "'id', NULL::int", "22023", "has null there"),
        ("{id}", "'id', ''", "22023", "has empty text there"),
        ("{id}", "'ID', 1", "22023", "has nothing there"),
        ("{id.part}", "'id', 1", "22023", "has nothing there"),
        ("k", "'id', unknownin(textout(current_user::text))", "22023", "determine data type"),
        ("k", "'id'", "22023", "even number"),
    ],
)
def test_errors_are_those_of_the_built_context(
    solo: Conn, key: str, members: str, code: str, message: str
) -> None:
    define(solo, quota(9), key=key)
    with raises(code, message):
        solo.one(f"SELECT rl_allow('r', jsonb_build_object({members}))")


def test_named_arguments_and_columns(solo: Conn) -> None:
    define(solo, quota(9), key="{id}")
    query = """SELECT rl_allow(cost => n, rule_set => 'r', context => jsonb_build_object('id', n))
               FROM generate_series(1, 3) n"""
    assert is_unfolded(solo, query)
    assert solo.rows(query) == [(True,)] * 3
    assert keys(solo) == [("1", 1), ("2", 2), ("3", 3)]


def test_a_volatile_context_that_is_sorted_by_is_built_once(conn: Conn) -> None:
    define(conn, quota(9), key="{id}")
    conn.execute("""CREATE SEQUENCE s;
        SELECT rl_allow('r', jsonb_build_object('id', nextval('s'))) FROM generate_series(1, 2)
        ORDER BY jsonb_build_object('id', nextval('s'))""")
    assert (keys(conn), conn.one("SELECT currval('s')")) == ([("1", 1), ("2", 1)], 2)


@pytest.mark.parametrize(
    ("condition", "charged"),
    [("n = 5 AND {call}", 1), ("{call} AND n > 7", 2), ("{call} AND md5(n::text) < '1'", 9)],
)
def test_conditions_are_tested_in_the_order_that_they_would_be(
    conn: Conn, condition: str, charged: int
) -> None:
    define(conn, quota(100))
    call = "rl_allow('r', jsonb_build_object('id', n))"
    query = f"SELECT n FROM generate_series(1, 9) n WHERE {condition.format(call=call)}"
    assert is_unfolded(conn, query)
    rows = conn.rows(query)
    assert left(conn) == 100 - charged
    conn.execute("ALTER FUNCTION rate_limit.allow STRICT")
    assert not is_unfolded(conn, query)
    assert (conn.rows(query), left(conn)) == (rows, 100 - 2 * charged)


def test_a_volatile_cost_is_evaluated_after_the_context(solo: Conn) -> None:
    define(solo, quota(9), key="{id}")
    solo.execute("""SET app.id = 1;
        SELECT rl_allow('r', jsonb_build_object('id', current_setting('app.id')),
                        set_config('app.id', '2', true)::numeric)""")
    assert keys(solo) == [("1", 2)]


def test_a_toasted_value_is_read_whole(conn: Conn) -> None:
    define(conn, quota(9), key="{id}")
    conn.execute("CREATE TABLE t AS SELECT repeat('ab', 20000) AS id")
    assert conn.one("SELECT rl_allow('r', jsonb_build_object('id', id)) FROM t")
    assert keys(conn) == [("ab" * 20000, 1)]


def test_the_most_members_that_a_call_can_have_still_work(solo: Conn) -> None:
    define(solo, quota(9), key="{m1}")
    for count in (49, 50):
        members = ", ".join(f"'m{n}', {n}" for n in range(count))
        assert solo.one(f"SELECT rl_allow('r', jsonb_build_object({members}))")
    assert keys(solo) == [("1", 2)]


def test_a_context_that_is_rolled_up_is_null(solo: Conn) -> None:
    define(solo, quota(9), key="{id}")
    with raises("22004", "context"):
        solo.rows("""SELECT rl_allow('r', jsonb_build_object('id', n)) FROM generate_series(1, 2) n
                     GROUP BY ROLLUP (jsonb_build_object('id', n))""")


@pytest.fixture
def app(db: Database, conn: Conn) -> Conn:
    """A role that may use the rule set, and has a plan for the call."""
    define(conn, quota(9))
    conn.execute("CREATE ROLE app LOGIN; SELECT rl_grant('r', 'app')")
    app = db.connect("app")
    app.execute(f"PREPARE call AS SELECT {CALL}")
    assert is_unfolded(app, "EXECUTE call")
    return app


def test_revoking_execute_holds_for_a_cached_plan(conn: Conn, app: Conn) -> None:
    conn.execute("REVOKE EXECUTE ON FUNCTION rl_allow FROM PUBLIC")
    with raises("42501", "permission denied for function"):
        app.one("EXECUTE call")
    assert left(conn) == 9


def test_a_call_needs_no_right_to_the_twin(conn: Conn, app: Conn) -> None:
    conn.execute("REVOKE USAGE ON SCHEMA rate_limit FROM PUBLIC")
    assert app.one(f"SELECT {CALL}")
    conn.execute("REVOKE EXECUTE ON FUNCTION rate_limit.allow FROM PUBLIC")
    assert app.one("EXECUTE call")


def test_the_twin_checks_the_grant(conn: Conn, app: Conn) -> None:
    conn.execute("SELECT rl_revoke('r', 'app')")
    with raises("42501", "rule set"):
        app.one("EXECUTE call")


@pytest.mark.parametrize(
    "option",
    [
        "SECURITY DEFINER",
        "SET search_path = ''",
        "STRICT",
        "COST 5",
        "STABLE",
        "PARALLEL RESTRICTED",
    ],
)
def test_an_altered_function_is_called_as_it_is(conn: Conn, app: Conn, option: str) -> None:
    conn.execute(f"ALTER FUNCTION rl_allow {option}")
    assert not is_unfolded(app, "EXECUTE call")
    assert app.one("EXECUTE call")


@pytest.mark.parametrize("volatility", ["STABLE", "IMMUTABLE"])
def test_a_twin_that_the_planner_would_run_is_not_used(conn: Conn, volatility: str) -> None:
    define(conn, quota(9))
    conn.execute(f"ALTER FUNCTION rl_allow {volatility}")
    conn.execute(f"ALTER FUNCTION rate_limit.allow {volatility}")
    assert conn.rows(f"SELECT n FROM generate_series(0, 1) n WHERE n = {CALL}::int") == [(1,)]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT rate_limit.allow('r', 1, 'id', 7)",
        "SELECT rate_limit.allow('r', 1, 'id')",
        "SELECT rate_limit.allow('r', 1, VARIADIC ARRAY['id', '7'])",
        "SELECT * FROM rate_limit.allow('r', 1, 'id', 7)",
        "CREATE VIEW v AS SELECT rate_limit.allow('r', 1, 'id', 7); TABLE v",
        "DO $$ BEGIN ASSERT rate_limit.allow('r', 1, 'id', 7); END $$",
    ],
)
def test_sql_cannot_call_the_twin(conn: Conn, query: str) -> None:
    define(conn, quota(9))
    with raises("0A000", "only the planner"):
        conn.execute(query)
    assert left(conn) == 9


@pytest.mark.parametrize(
    "query",
    [
        f"SELECT * FROM {CALL}",
        f"SELECT * FROM (SELECT {CALL} AS ok) AS inside WHERE ok",
        f"CREATE VIEW v AS SELECT {CALL}; TABLE v",
        f"CREATE FUNCTION f() RETURNS boolean RETURN {CALL}; SELECT f()",
        f"DO $$ BEGIN ASSERT {CALL}; END $$",
        f"CREATE TABLE t (ok boolean DEFAULT {CALL}); INSERT INTO t DEFAULT VALUES",
        f"CREATE TABLE t (CHECK ({CALL})); INSERT INTO t DEFAULT VALUES",
    ],
)
def test_a_call_is_charged_wherever_it_stands(conn: Conn, query: str) -> None:
    define(conn, quota(9))
    conn.execute(query)
    assert left(conn) == 8
