"""`rate_limit.calls`, and `skipped`, `errors` and `unseen` in `rate_limit.stats`."""

from harness import Conn, Database, raises
from harness.rules import quota_rule

STATS = "SELECT rule, allowed, skipped, errors, unseen FROM rate_limit.stats ORDER BY rule"


def test_each_call_counts_once_for_the_set_that_was_called(conn: Conn) -> None:
    conn.define("one", [quota_rule(4, "a", "{id}")])
    conn.define(
        "many", [{"include": "one"}, quota_rule(99, "b", "all"), quota_rule(99, "c", "all")]
    )
    conn.define("idle", [quota_rule(99, "d", "all")])
    for rule_set, key in [("one", 1), ("many", 2)]:
        for _ in range(5):
            conn.allow(rule_set, {"id": key})
        conn.peek(rule_set, {"id": key})
        for call in (conn.allow, conn.peek):
            with raises("22023"):
                call(rule_set)
    assert conn.rows("TABLE rate_limit.calls") == [("many", 4, 1, 1), ("one", 4, 1, 1)]
    assert conn.rows(STATS)[:2] == [("a", 8, 0, 2, []), ("b", 4, 0, 0, [])]


def test_skipped_and_unseen(db: Database, conn: Conn) -> None:
    typo = quota_rule(99, "typo", "all", when='$.pth == "/x" || $.h."x-y" == 1')
    conn.define("r", [quota_rule(99, "right", "all", when='$.path == "/x"'), typo])
    conn.define("outer", [{"include": "r", "when": "exists($.on)"}])
    assert conn.rows(STATS)[0] == ("right", 0, 0, 0, ["$.path"])
    with db.connect() as other:
        for rule_set, path in [("r", "/x"), ("r", "/y"), ("r", "/z"), ("outer", "/x")]:
            other.allow(rule_set, {"path": path})
    assert conn.rows(STATS) == [("right", 1, 3, 0, []), ("typo", 0, 4, 0, ['$.h."x-y"', "$.pth"])]

    # Edits lose no count, and give a rule none from before its time.
    for number in range(3):
        conn.define("r", [typo, quota_rule(99, f"new{number}", "all", when="$.n == 1")])
        conn.allow("r", {"h": {"x-y": 2}})
    assert conn.rows(STATS) == [("new2", 0, 1, 0, ["$.n"]), ("typo", 0, 7, 0, ["$.pth"])]
