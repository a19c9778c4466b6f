"""A major upgrade by logical replication, while the application runs."""

import threading
from concurrent.futures import ThreadPoolExecutor

from harness import Conn, Database, eventually
from harness.calls import left
from harness.durability import wait_for_orders
from harness.replication import DUMPED_TABLES, Link, grants
from harness.rules import bucket, log, quota, rule
from harness.storage import wait_until_saved

LIMIT = 1_000_000
TENANTS = 5
USAGE = "SELECT rule_set, rule, key, used, blocked_until FROM rate_limit.usage ORDER BY 1, 2, 3"


def place_orders(database: Database, stop: threading.Event) -> None:
    """Each order is charged in its own transaction, and some are rolled back."""
    sql = """INSERT INTO orders (tenant)
             SELECT %(tenant)s WHERE rl_allow('orders', jsonb_build_object('tenant', %(tenant)s))"""
    with database.connect() as conn:
        for number in range(LIMIT):
            with conn.transaction(force_rollback=number % 7 == 0):
                conn.execute(sql, {"tenant": number % TENANTS})
            if stop.is_set():
                return


def assert_every_rule_has_every_order(conn: Conn) -> None:
    for tenant in range(TENANTS):
        orders = conn.one("SELECT count(*) FROM orders WHERE tenant = %s", tenant)
        rules = conn.peek("orders", {"tenant": tenant})["rules"]
        assert [entry["used"] for entry in rules] == [orders] * 3


def test_a_cutover_under_load_loses_nothing(link: Link) -> None:
    old, new = link.publisher, link.subscriber
    policies = {"q": quota(LIMIT), "log": log(LIMIT, "1 day"), "b": bucket(LIMIT, per="1 day")}
    for conn in (old, new):
        conn.execute("CREATE ROLE app LOGIN")
        conn.define(
            "orders", [rule(it, name=name, key="{tenant}") for name, it in policies.items()]
        )
    old.define("r", [rule(quota(100), key="{id}")])
    old.one("SELECT rl_grant('r', 'app', true)")
    reserve = "SELECT rl_reserve('r', '{\"id\": 1}', 30) ->> 'reservation'"
    block = "SELECT rl_block('r', jsonb_build_object('id', %s), '1 day', 'n')"
    tokens = [old.one(reserve)]
    old.one(block, 2)
    old.one("SELECT rl_override('r', %s, factor => 2)", {"id": 4})
    # The subscriber has one of its own for that customer, and has cached it.
    new.define("r", [rule(quota(100), key="{id}")])
    new.one("SELECT rl_override('r', %s, factor => 9)", {"id": 4})
    assert left(new, {"id": 4}) == 900

    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(place_orders, link.source, stop) for _ in range(2)]
        try:
            wait_for_orders(old, 200)
            link.subscribe()
            tokens.append(old.one(reserve))
            old.one(block, 3)
            old.one("SELECT rl_ban('r', %s)", {"id": 5})
            old.one("SELECT rl_credit('r', %s, 50, 'n')", {"id": 6})
            # Calls on the subscriber, which fill its cache and keep its worker busy.
            for tenant in list(range(TENANTS)) * 6:
                assert not new.allow("orders", {"tenant": tenant}, 2 * LIMIT)
                wait_for_orders(new, 50)
        finally:
            stop.set()
        for client in clients:
            client.result()
    eventually(lambda: old.one("SELECT unsaved = 0 FROM rate_limit.health"))
    link.catch_up()
    assert_every_rule_has_every_order(new)
    assert new.rows(USAGE) == old.rows(USAGE)
    wait_until_saved(old)
    link.cut_over()

    for (table,) in old.rows(DUMPED_TABLES):
        rows = f"SELECT it::text FROM {table} it ORDER BY 1"
        sent = old.rows(rows)
        if table == "rate_limit.logged_counters":
            # The last byte of a state says that a subscription has brought the row.
            sent = [(row.removesuffix('00")') + '01")',) for (row,) in sent]
        assert new.rows(rows) == sent, table
    assert grants(new) == [("r", "app", True)]
    app = link.target.connect("app")
    assert [app.consume("r", {"id": key})["reason"] for key in (2, 3)] == ["blocked"] * 2
    assert app.consume("r", {"id": 5})["reason"] == "banned"
    assert [left(app, {"id": key}) for key in (1, 4, 6)] == [40, 200, 150]
    for token in tokens:
        app.one("SELECT rl_settle(%s, cost => 10)", token)
    assert left(app, {"id": 1}) == 80
    new.execute("INSERT INTO orders (tenant) SELECT 0 WHERE rl_allow('orders', '{\"tenant\": 0}')")
    wait_until_saved(new)
    assert_every_rule_has_every_order(new)
