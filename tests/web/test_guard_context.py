"""What rl_guard puts in the context, and what it leaves unread."""

from decimal import Decimal
from typing import Any

import pytest

from harness import Conn, raises
from harness.calls import used
from harness.rules import per_minute

UUID = "00000000-0000-4000-8000-000000000007"


def guarded(conn: Conn, columns: str, rule: dict[str, Any]) -> None:
    conn.define("t", [rule])
    conn.at(0)
    conn.execute(f"""
        CREATE TABLE t ({columns});
        CREATE TRIGGER guard AFTER INSERT OR UPDATE ON t
        FOR EACH ROW EXECUTE FUNCTION rl_guard('t')""")


@pytest.mark.parametrize(
    ("column", "value", "template", "key"),
    [
        ("c bigint", "9007199254740993", "{c}", "9007199254740993"),
        ("c numeric", "7.0", "{c}", "7"),
        ("c boolean", "true", "{c}", "true"),
        ("c uuid", f"'{UUID}'", "{c}", UUID),
        ("c inet", "'::ffff:192.0.2.1'", "{c|ip}", "192.0.2.1"),
        ("c varchar(40)", "' A@Example.org'", "{c|lower}", "a@example.org"),
        ("c date", "'2040-02-29'", "{c}", "2040-02-29"),
        ("c jsonb", """'{"org": {"id": 7}}'""", "{c.org.id}", "7"),
        ("c json", """'{"org": {"id": 7}}'""", "{c.org.id}", "7"),
        ('"authorId" int', "7", "{authorId}", "7"),
        ("n int, c int GENERATED ALWAYS AS (n * 2) STORED", "7", "{c}", "14"),
    ],
)
def test_columns_become_keys(conn: Conn, column: str, value: str, template: str, key: str) -> None:
    guarded(conn, column, per_minute(3, template))
    conn.execute(f"SET DateStyle = German; INSERT INTO t VALUES ({value})")
    assert used(conn) == {key: 1}


def test_writer_cannot_change_a_key_with_a_display_setting(conn: Conn) -> None:
    guarded(conn, "at timestamptz, digest bytea", per_minute(9, "{at}{digest}"))
    for zone, output in [("UTC", "hex"), ("Asia/Tokyo", "escape")]:
        conn.execute(f"SET TimeZone = '{zone}'; SET bytea_output = {output}")
        conn.execute("INSERT INTO t VALUES ('2040-01-01 00:00Z', 'abc')")
    assert list(used(conn).values()) == [2]


def test_conditions_costs_and_parameters_read_columns(conn: Conn) -> None:
    rule = per_minute("$.cap", "all", when='$.tags[*] == "paid"', cost="$.amount * 2")
    guarded(conn, "tags text[], amount numeric, cap int", rule)
    conn.execute("INSERT INTO t VALUES ('{free}', 99, 1), ('{new,paid}', 1.25, 5)")
    with raises("PT429"):
        conn.execute("INSERT INTO t VALUES ('{paid}', 1.5, 5)")
    assert used(conn) == {"all": Decimal("2.5")}


@pytest.mark.parametrize(
    "when",
    [
        "$.flag == 1",
        '$."flag" == 1',
        "exists($.* ? (@ == 1))",
        "exists($.** ? (@ == 1))",
        "$[0].flag == 1",
        "exists($ ? (@.flag == 1))",
        "exists($.other ? ($.flag == 1))",
        'exists($.keyvalue() ? (@.key == "flag" && @.value == 1))',
        "!($.flag == 0)",
    ],
)
def test_column_is_found_however_a_path_reaches_it(conn: Conn, when: str) -> None:
    guarded(conn, "flag int, other text", per_minute(3, "all", when=when))
    conn.execute("INSERT INTO t VALUES (0, 'x'), (1, 'x')")
    assert used(conn) == {"all": 1}


def test_rl_holds_the_request_and_no_column_overrides_it(conn: Conn) -> None:
    key = "{rl.op}/{rl.table}/{rl.role}/{rl.jwt.sub}"
    guarded(conn, "rl jsonb", per_minute(3, key))
    conn.execute("""SET request.jwt.claims = '{"sub": "me"}'""")
    conn.one("INSERT INTO t VALUES (%s)", {"op": "x", "table": "x", "jwt": {"sub": "other"}})
    assert used(conn) == {"INSERT/t/postgres/me": 1}


def test_guard_follows_changes_to_the_table_and_the_rules(conn: Conn) -> None:
    guarded(conn, "a text, b text", per_minute(9, "{a}"))
    conn.execute("INSERT INTO t VALUES ('first', 'second')")
    conn.define("t", [per_minute(9, "{b}")])
    conn.execute("INSERT INTO t VALUES ('first', 'second')")
    conn.execute("ALTER TABLE t DROP COLUMN b")
    with raises("22023", "b"):
        conn.execute("INSERT INTO t VALUES ('first')")
    conn.execute("ALTER TABLE t ADD COLUMN b int DEFAULT 3; UPDATE t SET a = 'old row'")
    assert used(conn) == {"first": 1, "second": 1, "3": 2}


@pytest.mark.parametrize(("when", "is_read"), [("$.n > 0", False), ('$.body != ""', True)])
def test_large_column_is_read_only_if_a_rule_names_it(conn: Conn, when: str, is_read: bool) -> None:
    guarded(conn, "n int, body text", per_minute(9, "{n}", when=when))
    conn.execute("ALTER TABLE t ALTER body SET STORAGE EXTERNAL")
    conn.execute("INSERT INTO t VALUES (1, repeat('x', 1024 * 1024))")
    toast_reads = """
        SELECT pg_stat_get_xact_blocks_fetched(reltoastrelid) FROM pg_class WHERE relname = 't'"""
    with conn.transaction():
        before = conn.one(toast_reads)
        conn.execute("UPDATE t SET n = 2")
        assert (conn.one(toast_reads) > before) == is_read
    assert used(conn) == {"1": 1, "2": 1}
