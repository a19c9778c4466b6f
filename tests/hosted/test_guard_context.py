"""The tests of what rl_guard puts in the context, through the relay."""

from harness import Conn
from harness.calls import used
from harness.hosted import borrow_tests
from harness.rules import per_minute
from web import test_guard_context

LEFT_OUT = {
    "test_large_column_is_read_only_if_a_rule_names_it": "the whole row is sent",
    "test_rl_holds_the_request_and_no_column_overrides_it": "it expects the superuser",
}
globals().update(borrow_tests(test_guard_context, but=LEFT_OUT))


def test_rl_holds_the_hosted_databases_role_and_request(conn: Conn) -> None:
    rule = per_minute(3, "{rl.op}/{rl.table}/{rl.role}/{rl.jwt.sub}")
    test_guard_context.guarded(conn, "rl jsonb", rule)
    conn.execute("""SET request.jwt.claims = '{"sub": "me"}'""")
    conn.one("INSERT INTO t VALUES (%s)", {"op": "x", "role": "x", "jwt": {"sub": "other"}})
    assert used(conn) == {"INSERT/t/owner/me": 1}
    assert conn.one("SELECT rl_request()") == {"role": "owner", "jwt": {"sub": "me"}}
