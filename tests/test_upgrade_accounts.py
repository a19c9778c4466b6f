"""Credit, history, debts and open reservations that 0.2.0 itself wrote keep their balances."""

from pathlib import Path
from typing import Any

import pytest

from harness import FROZEN, Conn, Installation, Server, raises
from harness.quotas import Customer, day
from harness.releases import RELEASES, Release, update
from harness.rules import quota, rule

KEYS = range(1, 9)
HISTORY = "SELECT key, period_start, used, credit_used FROM rate_limit.history ORDER BY 1, 2"


def populate(conn: Conn) -> dict[str, str]:
    """Returns the tokens of the reservations that stay open."""
    Customer(conn).define()
    customers = [Customer(conn, key=key) for key in KEYS]
    spender, debtor, reserver, wallet, late, downgraded, indebted, reset = customers
    spender.top_up(50, "order")
    spender.top_up(30, expires_at=day(45))
    spender.consume(25)
    late.top_up(100)
    tokens = {"overrun": late.reserve(10, ttl="60 days"), "low": late.reserve(8, ttl="60 days")}
    Customer(conn, 1000, key=10).consume(100)
    conn.at(day(35))
    conn.define("plain", [rule(quota("$.limit") | {"period": "month"}, key="{id}")])
    conn.consume("plain", {"id": 1, "limit": 1000}, 800)
    spender.consume(14)
    conn.one("SELECT rl_charge('r', %s, 17)", debtor.context())
    reserver.top_up(20)
    reserver.consume(4)
    tokens["running"] = reserver.reserve(16)
    wallet.top_up(40)
    wallet.consume(15, limit=0)
    tokens["wallet"] = wallet.reserve(6, limit=0)
    downgraded.consume(799, limit=1000)
    conn.one("SELECT rl_charge('r', %s, 1)", downgraded.context())
    downgraded.top_up(50)
    conn.one("SELECT rl_charge('r', %s, 17)", indebted.context())
    indebted.top_up(20)
    reset.consume(10)
    reset.reset()
    reset.consume(10)
    for key in (11, 12):
        Customer(conn, 100, key).consume(7)
        tokens[f"wiped {key}"] = Customer(conn, 100, key).reserve(5, ttl="60 days")
    conn.define("slots", [rule({"algorithm": "concurrency", "limit": 3})])
    reserve = "SELECT rl_reserve('slots', '{}', ttl => '9 days') ->> 'reservation'"
    return tokens | {"released": conn.one(reserve), "extended": conn.one(reserve)}


def balances(conn: Conn) -> list[Any]:
    answers: list[Any] = []
    for now in (36, 50, 70):
        conn.at(day(now))
        answers += [Customer(conn, key=key).left() for key in KEYS]
        answers += [Customer(conn, key=key).credit() for key in KEYS]
        answers += [conn.peek("slots")["remaining"], conn.rows(HISTORY)]
    conn.at(day(36))
    return answers


def go_on(conn: Conn, tokens: dict[str, str]) -> None:
    customers = [Customer(conn, key=key) for key in KEYS]
    spender, debtor, reserver, wallet, late, downgraded, indebted, reset = customers
    with raises("2BP01", "has had top-ups"):
        conn.define("r", [rule(quota(10), name="other")])
    assert not spender.top_up(50, "order")
    assert spender.consume(12)["remaining"] == 49
    assert spender.bills() == [(25, 15, 0), (26, 16, 0)]
    soonest, lasting = sorted(spender.credits(), key=lambda credit: credit[1])
    assert (soonest[1:], lasting[1:]) == ((30, 0), (50, 49))
    assert (spender.revoke(lasting[0]), spender.revoke(lasting[0]), spender.left()) == (49, 0, 0)

    # 0.2.0 cannot tell a debt from a downgrade. Either counts against calls, and is not billed.
    assert not debtor.consume(0)["allowed"]
    debtor.top_up(9)
    assert (debtor.consume(1)["remaining"], debtor.bills()) == (1, [(18, 1, 0)])
    assert (indebted.consume(3)["remaining"], indebted.credit()) == (10, 17)
    downgraded.charge(1)
    assert (downgraded.credit(), downgraded.bills()) == (49, [(801, 1, 0)])
    assert downgraded.left(limit=1000) == 249
    assert reset.bills() == [(20, 0, 0)]

    reserver.cancel(tokens["running"])
    assert (reserver.left(), reserver.bills()) == (26, [(4, 0, 0)])

    wallet.cancel(tokens["wallet"])
    wallet.consume(5, limit=0)
    assert (wallet.credit(), wallet.bills()) == (20, [(20, 20, 0)])

    late.settle(tokens["low"], 3)
    late.settle(tokens["overrun"], 30)
    assert (late.credit(), late.bills()) == (77, [(33, 23, 0)])

    # Neither a month that is over nor the running one is judged anew by a smaller plan.
    smaller = Customer(conn, key=10)
    smaller.charge(50, at=day(30))
    assert smaller.bills() == [(150, 0, 0)]
    context = {"id": 1, "limit": 10}
    conn.one("SELECT rl_charge('plain', %s, 1)", context)
    conn.one("SELECT rl_credit('plain', %s, 50, 'n')", context)
    assert conn.peek("plain", context, 0)["remaining"] == 49

    # A reset or a clearing leaves an estimate in the history, so it can still be taken back there.
    first, second = Customer(conn, 100, 11), Customer(conn, 100, 12)
    first.reset()
    first.consume(1)
    first.cancel(tokens["wiped 11"])
    conn.one("SELECT rl_clear('r')")
    second.settle(tokens["wiped 12"], 2)
    assert (first.bills(), second.bills(), second.left()) == ([(8, 0, 0)], [(9, 0, 0)], 100)

    conn.one("SELECT rl_settle(%s)", tokens["released"])
    assert conn.one("SELECT rl_extend(%s, '30 days')", tokens["extended"])
    conn.at(day(60))
    assert conn.peek("slots")["remaining"] == 2


def test_in_place_and_from_a_dump(scratch: Path) -> None:
    installation = Release(RELEASES / "0.2.0").install(scratch)
    with Server(FROZEN, installation=installation) as server:
        db = server.create_database()
        conn = db.connect()
        tokens = populate(conn)
        conn.execute("""
            CREATE VIEW bills AS SELECT * FROM rl_history('r', '{"id": 1}');
            CREATE VIEW charging AS
              SELECT rl_charge('r', '{"id": 9, "limit": 5}', 2) -> 'remaining'""")
        expected, bills = balances(conn), conn.rows("TABLE bills")
        # Some of it is still in the journal.
        dump = db.run("pg_dump")
        conn.execute("REVOKE EXECUTE ON FUNCTION rl_credit FROM PUBLIC")

        server.stop()
        installation.copy_extension_from(Installation.staged())
        conn = server.start().database(db.name).connect()
        with raises("55000", "ALTER EXTENSION rate_limit UPDATE"):
            conn.one("TABLE charging")
        conn.execute("ALTER EXTENSION rate_limit UPDATE")
        restored = server.create_database(extension=False)
        restored.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", stdin=dump)

        for each in (conn, restored.connect()):
            assert balances(each) == expected
            assert (each.rows("TABLE bills"), each.one("TABLE charging")) == (bills, 3)
            go_on(each, tokens)
        may_credit = "SELECT has_function_privilege('pg_monitor', 'rl_credit'::regproc, 'execute')"
        assert not conn.one(may_credit)


def test_after_refunds_and_changes_of_anchor(scratch: Path) -> None:
    installation = Release(RELEASES / "0.2.0").install(scratch)
    with Server(FROZEN, installation=installation) as server:
        db = server.create_database()
        conn = db.connect()
        refunded, wallet, moved = Customer(conn, 100, 1), Customer(conn), Customer(conn, 100, 3)
        refunded.define(anchor="2039-12-10").consume(20)
        prepaid = Customer(conn, 0, 4)
        prepaid.top_up(20)
        prepaid_token = prepaid.reserve(5)
        refunded.reset()
        refunded.consume(7)
        tokens = [refunded.reserve(5)]
        wallet.top_up(20)
        wallet.consume(10)
        tokens.append(wallet.define(anchor="2039-12-20").reserve(5))
        moved.consume(8)
        tokens.append(moved.define(anchor="2039-12-10").reserve(5))
        moved.define(anchor="2039-12-20")

        conn = update(db)
        refunded, wallet, moved = refunded.on(conn), wallet.on(conn), moved.on(conn)
        refunded.refund(12)
        moved.consume(1)
        before = moved.bills()
        for token in tokens:
            refunded.cancel(token)
        prepaid.on(conn).cancel(prepaid_token)
        assert (prepaid.on(conn).credit(), prepaid.on(conn).bills()) == (20, [])
        assert {
            "refunded": refunded.bills(),
            "wallet": (wallet.credit(), wallet.bills()),
            "moved": (before, moved.left(), moved.bills()),
        } == {
            "refunded": [(20, 0, 0)],
            "wallet": (20, [(10, 0, 0)]),
            "moved": ([(5, 0, 0), (9, 0, 0)], 91, [(9, 0, 0)]),
        }


def test_a_wiped_estimate_comes_off_its_own_period(scratch: Path) -> None:
    installation = Release(RELEASES / "0.2.0").install(scratch)
    with Server(FROZEN, installation=installation) as server:
        db = server.create_database()
        conn = db.connect()
        conn.at(day(30.5))
        late, daily, tokens = Customer(conn, 100, 1).define(), Customer(conn, 100, 2), []
        for customer in (late, daily):
            customer.consume(7)
            tokens.append(customer.reserve(5))
            customer.reset()
        # The day ends with the month.
        daily.define(period="day").consume(6)
        daily.define()

        conn = update(db)
        conn.at(day(30.6))
        late, daily = late.on(conn), daily.on(conn)
        for token in tokens:
            late.cancel(token)
        conn.at(day(33))
        late.define(keep="2 years").charge(1, at=day(20))
        assert (late.bills(), daily.bills()) == ([(8, 0, 0)], [(7, 0, 0), (6, 0, 0)])


@pytest.mark.parametrize("now", [1, 12])
def test_a_cancellation_finds_a_charge_that_went_into_a_later_period(
    scratch: Path, now: int
) -> None:
    installation = Release(RELEASES / "0.2.0").install(scratch)
    with Server(FROZEN, installation=installation) as server:
        db = server.create_database()
        customer = Customer(db.connect(), 100)
        customer.define(keep=None, anchor="2039-12-20").consume(8)
        token = customer.define(keep=None, anchor="2039-12-10").reserve(5)

        customer = customer.on(update(db))
        customer.define(anchor="2039-12-10").top_up(1)
        customer.conn.at(day(now))
        customer.cancel(token)
        assert (customer.left(), customer.bills()) == (93, [(8, 0, 0)])
