"""psql's \\df+ and \\d+ explain everything that the extension creates."""

from harness import Conn


def test_every_function_table_and_view_has_a_comment(conn: Conn) -> None:
    members = conn.rows("""
        SELECT object.identity, obj_description(objid, classid::regclass::name)
        FROM pg_depend, pg_identify_object(classid, objid, 0) AS object
        WHERE deptype = 'e'
          AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'rate_limit')
          AND object.type IN ('function', 'procedure', 'aggregate', 'table', 'view')""")
    assert "rate_limit.rules" in dict(members)
    assert [name for name, comment in members if not comment] == []
