"""The publisher's rules win, and its grants go to the roles of the same names or to nobody."""

import pytest

from harness import Conn, Database, raises
from harness.calls import define, left, names
from harness.replication import DUMPED_TABLES, Link, grants
from harness.rules import fixed, quota, rule

EXPORT = "SELECT rl_export('r')"


def test_the_first_copy_replaces_what_migrations_have_defined(link: Link) -> None:
    for conn in (link.publisher, link.subscriber):
        conn.execute("CREATE ROLE app")
    define(link.subscriber, quota(1))
    link.subscriber.one("SELECT rl_drop('r')")
    link.subscriber.define("r", [rule(quota(5)), rule(fixed(1), name="stale")])
    link.subscriber.define("local", [rule(quota(7))])
    link.subscriber.one("SELECT rl_grant('r', 'app', true)")
    assert link.subscriber.allow("r")
    link.publisher.define("base", [rule(quota(500), name="shared")])
    link.publisher.define("r", [{"include": "base"}, rule(quota(100))])
    link.publisher.one("SELECT rl_grant('r', 'app')")
    link.publisher.consume("r", cost=10)

    link.subscribe()
    assert link.subscriber.one(EXPORT) == link.publisher.one(EXPORT)
    assert grants(link.subscriber) == [("r", "app", False)]
    assert left(link.subscriber) == 90
    assert left(link.subscriber, rule_set="local") == 7


@pytest.mark.parametrize("first", ["rules", "generations"])
def test_the_first_copy_keeps_the_usage_of_the_subscribers_own_sets(link: Link, first: str) -> None:
    publisher, subscriber = link.publisher, link.subscriber
    for name in ("old", "cleared_here", "cleared_on_both"):
        subscriber.define(name, [rule(quota(100))])
        subscriber.one("SELECT rl_clear(%s)", name)
        subscriber.consume(name, cost=5)
    subscriber.one("SELECT rl_rename('old', 'own')")
    for name in ("cleared_here", "cleared_on_both"):
        publisher.define(name, [rule(quota(100))])
    publisher.one("SELECT rl_clear('cleared_on_both')")
    for name in ("cleared_here", "cleared_on_both"):
        publisher.consume(name, cost=10)
    others = [table for (table,) in publisher.rows(DUMPED_TABLES) if table != f"rate_limit.{first}"]
    publisher.execute(f"""DROP PUBLICATION everything;
        CREATE PUBLICATION everything FOR TABLE orders, rate_limit.{first}""")

    link.subscribe()
    publisher.execute(f"ALTER PUBLICATION everything ADD TABLE {', '.join(others)}")
    link.refresh()
    sets = ["own", "cleared_here", "cleared_on_both"]
    assert [left(subscriber, rule_set=name) for name in sets] == [95, 90, 90]


def test_a_set_renamed_here_shares_no_counter_with_the_publishers(link: Link) -> None:
    for conn in (link.publisher, link.subscriber):
        conn.define("old", [rule(quota(100)), rule(quota(5), name="removed")])
        conn.define("old", [rule(quota(100))])
    link.subscriber.one("SELECT rl_rename('old', 'own')")
    link.publisher.consume("old", cost=30)
    link.publisher.execute("""DROP PUBLICATION everything;
        CREATE PUBLICATION everything FOR TABLE orders, rate_limit.generations""")
    link.subscribe()
    link.publisher.execute("""ALTER PUBLICATION everything
        ADD TABLE rate_limit.rules, rate_limit.logged_counters, rate_limit.journal""")
    link.refresh()
    assert [left(link.subscriber, rule_set=name) for name in ("own", "old")] == [100, 70]


def test_a_migration_may_run_on_both_sides(link: Link) -> None:
    define(link.publisher, quota(100))
    link.subscribe()
    for conn, limit in ((link.subscriber, 7), (link.publisher, 8)):
        conn.one("SELECT rl_drop('r')")
        conn.define("r", [rule(quota(limit)), rule(fixed(50), name="added")])
    link.publisher.consume("r", cost=2)
    link.catch_up()
    decision = link.subscriber.peek("r")
    assert (names(decision), decision["remaining"]) == (["n", "added"], 6)


def test_renames_and_plain_edits_arrive_with_their_usage(link: Link) -> None:
    define(link.publisher, quota(100))
    link.subscribe()
    link.publisher.consume("r", cost=10)
    link.publisher.execute(
        "UPDATE rate_limit.rules SET name = 'm', policy = policy || '{\"limit\": 50}'"
    )
    link.publisher.one("SELECT rl_rename('r', 's')")
    link.catch_up()
    decision = link.subscriber.peek("s")
    assert (names(decision), decision["remaining"]) == (["m"], 40)


def test_a_pause_and_its_end_arrive(link: Link) -> None:
    define(link.publisher, quota(1))
    link.subscribe()
    for change, is_allowed in [("rl_pause('r', '1 hour')", True), ("rl_resume('r')", False)]:
        assert link.subscriber.peek("r", cost=2)["allowed"] != is_allowed
        link.publisher.one(f"SELECT {change}")
        link.catch_up()
        assert link.subscriber.peek("r", cost=2)["allowed"] == is_allowed


@pytest.mark.parametrize("binary", [False, True], ids=["text", "binary"])
def test_a_grant_never_passes_to_another_role(link: Link, binary: bool) -> None:
    publisher, subscriber = link.publisher, link.subscriber
    define(publisher, quota(100))
    # Servers of different versions are at different OIDs. Large objects use some up.
    next_oid = "SELECT lo_creat(-1)"
    level = max(publisher.one(next_oid), subscriber.one(next_oid))
    for conn in (publisher, subscriber):
        while conn.one(next_oid) <= level:
            pass
    for role in ("absent", "gone", '"Both Sides"', "later"):
        publisher.execute(f"CREATE ROLE {role}")
    # Enough to have every OID that those have.
    for number in range(20):
        subscriber.execute(f"CREATE ROLE stranger_{number}")
    oids = "SELECT oid FROM pg_roles WHERE rolname = 'gone' OR rolname ^@ 'stranger'"
    assert set(publisher.rows(oids)) < set(subscriber.rows(oids))
    subscriber.execute('CREATE ROLE "Both Sides" LOGIN; CREATE ROLE gone')
    publisher.one("SELECT rl_grant('r', role) FROM unnest('{absent,gone,Both Sides}'::text[]) role")
    publisher.execute("DROP ROLE gone; CREATE ROLE gone")

    link.subscribe(binary=binary)
    publisher.one("SELECT rl_grant('r', 'later', true)")
    link.catch_up()
    subscriber.execute("CREATE ROLE later LOGIN")
    assert grants(subscriber) == [("r", '"Both Sides"', False)]
    assert "role absent does not exist" in link.target.server.log
    with raises("42501"):
        link.target.connect("later").peek("r")

    app = link.target.connect("Both Sides")
    assert left(app) == 100
    publisher.one("SELECT rl_revoke('r', role) FROM unnest('{absent,Both Sides}'::text[]) role")
    link.catch_up()
    with raises("42501"):
        app.peek("r")


def test_altering_another_table_needs_no_right_to_the_catalogs(db: Database, conn: Conn) -> None:
    conn.execute("CREATE ROLE migrator LOGIN; REVOKE SELECT ON pg_proc, pg_trigger FROM PUBLIC")
    migrator = db.connect("migrator")
    migrator.execute("CREATE TEMP TABLE own (); ALTER TABLE own ADD n int")
    assert migrator.rows("SELECT n FROM own") == []


def test_a_trigger_on_the_subscriber_edits_rules_as_any_sql_does(link: Link) -> None:
    define(link.publisher, quota(100))
    link.subscribe()
    link.subscriber.execute("""
        CREATE FUNCTION add_rule() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
          INSERT INTO rate_limit.rules (rule_set, name, key, policy)
          SELECT rule_set, 'order', key, policy FROM rate_limit.rules;
          RETURN NULL;
        END $$;
        CREATE TRIGGER add_rule AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION add_rule();
        ALTER TABLE orders ENABLE ALWAYS TRIGGER add_rule""")
    link.catch_up()
    assert [it["name"] for it in link.subscriber.consume("r")["rules"]] == ["n", "order"]
