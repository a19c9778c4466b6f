"""rl_forget."""

from hashlib import sha256

import pytest

from harness import Conn, Database, NewServer, raises
from harness.rules import per_minute, per_user, shared

ANN, OTHER = "Ann@example.org", "jo.ann@example.org"
FORMS = [ANN, ANN.lower(), *(sha256(form.encode()).hexdigest() for form in (ANN, ANN.lower()))]
FORGET = "SELECT rl_forget('api', %s)"
USED = "SELECT sum(used) FROM rl_usage('api', %s)"
QUOTA = {"algorithm": "quota", "limit": 2}


def everything(db: Database) -> str:
    """The rows of every table and view, and a dump."""
    conn = db.connect()
    conn.execute("CHECKPOINT")
    names = conn.rows(
        "SELECT oid::regclass::text FROM pg_class"
        " WHERE relnamespace = 'rate_limit'::regnamespace AND relkind IN ('r', 'v')"
    )
    rows = [conn.rows(f"SELECT it::text FROM {name} it") for (name,) in names]
    return str(rows) + db.run("pg_dump")


def found_in(text: str) -> list[str]:
    text = text.replace(OTHER, "").replace(OTHER.encode().hex(), "")
    return [form for form in FORMS if form in text or form.encode().hex() in text]


def use(conn: Conn) -> None:
    rules = [
        per_minute(9, "{mail}", "plain", storage="unlogged"),
        per_minute(0, "m:{mail|lower|hash}", "hashed", policy=QUOTA, block_for="1 day"),
        per_minute(0, "{mail|lower}:{ip}", "pair", policy=QUOTA),
        per_minute(9, "{ip}/{mail|hash}", "fast", storage="memory"),
        shared(99),
    ]
    conn.define("api", [*rules, per_minute(0, "old:{mail}", "removed", policy=QUOTA)])
    for mail in (ANN, OTHER):
        conn.one("SELECT rl_reserve('api', %s, id => 'x')", {"mail": mail, "ip": "a"})
        assert [conn.allow("api", {"mail": mail, "ip": "b"}) for _ in range(2)] == [True, False]
    conn.define("api", rules)


@pytest.mark.parametrize("restart", [False, True])
def test_no_trace_is_left(new_server: NewServer, restart: bool):
    db = new_server().create_database().freeze()
    use(db.connect())
    if restart:
        db.server.restart()
    conn = db.connect()
    assert len(found_in(everything(db))) >= 3
    before = conn.one(USED, {"mail": OTHER, "ip": "b"})
    # Counters, a block and a reservation; and in memory alone, two counters and an event.
    assert conn.one(FORGET, {"mail": ANN}) == (7 if restart else 10)
    assert found_in(everything(db)) == []
    assert conn.one(FORGET, {"mail": ANN}) == 0
    assert conn.one(USED, {"mail": OTHER, "ip": "b"}) == before
    assert conn.one("SELECT count(*) FROM rate_limit.reservations") == 1
    db.server.restart("immediate")
    assert found_in(everything(db)) == []
    assert db.connect().allow("api", {"mail": ANN, "ip": "b"})


def test_a_rollback_keeps_the_usage(conn: Conn):
    use(conn)
    before = conn.rows("SELECT rule, key, used, blocked_until FROM rate_limit.usage ORDER BY 1, 2")
    with conn.transaction(force_rollback=True):
        conn.one(FORGET, {"mail": ANN})
    assert (
        conn.rows("SELECT rule, key, used, blocked_until FROM rate_limit.usage ORDER BY 1, 2")
        == before
    )


def test_only_the_same_path_of_the_same_rule_set_is_erased(conn: Conn):
    for name in ("api", "other"):
        conn.define(name, [per_minute(1, "{org}:{id}", "user")])
        for org, user in [(7, 1), (1, 7), (1, 7), (1, 77)]:
            conn.allow(name, {"org": org, "id": user})
    assert conn.one(FORGET, {"id": 7}) == 2
    keys = "SELECT rule_set, array_agg(key ORDER BY key) FROM rate_limit.usage GROUP BY 1"
    assert dict(conn.rows(keys)) == {"api": ["1:77", "7:1"], "other": ["1:7", "1:77", "7:1"]}
    assert conn.rows("SELECT rule_set FROM rate_limit.events") == [("other",)]


def test_it_is_for_administrators_and_refuses_a_context_that_no_key_reads(db: Database, conn: Conn):
    conn.define("api", [per_user(1)])
    conn.execute("CREATE ROLE manager LOGIN; SELECT rl_grant('api', 'manager', true)")
    with raises("42501"):
        db.connect("manager").one(FORGET, {"id": 1})
    with raises("22023"):
        conn.one(FORGET, {"user": 1})


def test_credit_history_and_overrides_go_too(db: Database, conn: Conn):
    monthly = {**QUOTA, "period": "1 month", "keep": "1 year"}
    conn.define("api", [per_minute(0, "{mail|lower|hash}", "user", policy=monthly)])
    conn.consume("api", {"mail": ANN})
    conn.one("SELECT rl_credit('api', %s, 5, 'user', id => 'order 1')", {"mail": ANN})
    conn.one("SELECT rl_ban('api', %s)", {"mail": ANN})
    # Usage, the account, the top-up's id and the ban.
    assert conn.one(FORGET, {"mail": ANN}) == 4
    assert found_in(everything(db)) == []
    assert conn.rows("SELECT remaining, credit FROM rl_usage('api', %s)", {"mail": ANN}) == [(2, 0)]
