"""After a change of anchor or time zone, each charge counts until its own period ends."""

import random
from datetime import datetime, timedelta
from typing import Any

import pytest

from harness import T0, Conn, Database, NewServer, raises
from harness.quotas import Customer, day
from harness.storage import durable

LATER, SOONER = "2039-12-21", "2039-12-11"


@pytest.mark.parametrize("keep", [None, "1 year"])
@pytest.mark.parametrize("storage", ["logged", "unlogged", "memory"])
@pytest.mark.parametrize("counts", ["commits", "attempts"])
def test_a_new_period_may_end_before_the_old(
    conn: Conn, counts: str, storage: str, keep: str | None
) -> None:
    customer = Customer(conn, 100)
    customer.define(counts, storage, keep=keep, anchor=LATER).consume(10)
    customer.define(counts, storage, keep=keep, anchor=SOONER).consume(88)
    waits = [customer.consume(cost)["available_at"] for cost in (3, 90, 91)]
    assert waits == [day(10).isoformat(), day(10).isoformat(), day(20).isoformat()]
    for now, left in [(9.9, 2), (10, 90), (19.9, 90), (20, 100)]:
        conn.at(day(now))
        assert customer.left() == left


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("commits", [False, True])
def test_another_transactions_period_is_not_this_charges(
    db: Database, conn: Conn, commits: bool, is_open: bool
) -> None:
    customer = Customer(conn, 100).define(keep=None, anchor="$.since")
    sooner, later = (customer.context() | {"since": since} for since in (SOONER, LATER))
    conn.consume("r", sooner, 1)
    other = db.connect()
    with other.transaction(force_rollback=not commits):
        other.consume("r", later, 10)
        if is_open:
            conn.consume("r", sooner, 80)
    if not is_open:
        conn.consume("r", sooner, 80)
    conn.at(day(10))
    assert conn.peek("r", sooner, 0)["remaining"] == (90 if commits else 100)


def test_an_overrun_stays_in_its_period_after_a_refund_has_emptied_that(conn: Conn) -> None:
    customer = Customer(conn, 100).define(keep=None, anchor=SOONER)
    token = customer.reserve(5)
    customer.refund(5)
    customer.define(keep=None, anchor=LATER).consume(10)
    customer.settle(token, 55)
    assert customer.left() == 40
    conn.at(day(10))
    assert customer.left() == 90


@pytest.mark.parametrize("now", [1, 12])
def test_a_cancellation_takes_nothing_off_the_old_period(conn: Conn, now: int) -> None:
    customer = Customer(conn, 100)
    customer.define(keep=None, anchor=LATER).consume(8)
    token = customer.define(keep=None, anchor=SOONER).reserve(5)
    conn.at(day(now))
    customer.cancel(token)
    assert customer.left() == 92


@pytest.mark.parametrize("keep", [None, "1 year"])
def test_a_debt_that_an_upgrade_covers_ends_with_its_own_period(
    conn: Conn, keep: str | None
) -> None:
    customer = Customer(conn).define(keep=keep, anchor=SOONER)
    customer.charge(15)
    customer.limit = 30
    assert customer.define(keep=keep, anchor=LATER).consume(1)["remaining"] == 14
    conn.at(day(10))
    assert customer.left() == 29
    assert customer.bills() == ([(15, 0, 0), (1, 0, 0)] if keep else [])


@pytest.mark.parametrize("keep", [None, "1 year"])
def test_a_cancelled_charge_does_not_put_off_the_reset(conn: Conn, keep: str | None) -> None:
    customer = Customer(conn).define(keep=keep, anchor=SOONER)
    customer.consume(3)
    customer.cancel(customer.define(keep=keep, anchor=LATER).reserve(2))
    assert conn.peek("r", customer.context())["reset_at"] == day(10).isoformat()


@pytest.mark.parametrize("commits", [False, True])
def test_nothing_rolls_over_that_an_open_charge_in_another_period_would_take_away(
    db: Database, conn: Conn, commits: bool
) -> None:
    customer = Customer(conn).define(rollover=1, anchor="$.since")
    sooner, later = (customer.context() | {"since": since} for since in (SOONER, LATER))
    conn.consume("r", sooner, 1)
    other = db.connect()
    with other.transaction(force_rollback=not commits):
        other.consume("r", later, 1)
        conn.at(day(10))
        assert conn.peek("r", later, 0)["remaining"] == 9
    assert conn.peek("r", later, 0)["remaining"] == (9 if commits else 19)


@pytest.mark.parametrize("segments", [2, 110])
def test_a_refund_pays_off_the_old_periods_overage_or_is_refused(conn: Conn, segments: int) -> None:
    customer = Customer(conn).define(anchor=SOONER)
    customer.charge(15)
    customer.limit = 30
    customer.define(anchor=LATER).charge(20)
    for number in range(segments):
        customer.limit = 3 + number % 2
        customer.charge(1)
    if segments > 100:
        with raises("54000", "too many changes"):
            customer.refund(segments + 20)
    else:
        customer.refund(segments + 20)
        assert customer.bills() == [(15, 0, 0)]


def test_both_periods_survive_a_crash(new_server: NewServer) -> None:
    server = new_server()
    db = server.create_database().freeze()
    customer = Customer(db.connect(), 100)
    customer.define(keep=None, anchor=LATER).consume(10)
    customer.define(keep=None, anchor=SOONER).consume(88)
    server.kill()
    server.start()
    customer = customer.on(db.connect())
    assert customer.left() == 2
    customer.conn.at(day(10))
    assert customer.left() == 90


@pytest.mark.parametrize("how", ["moves later", "is reset first"])
def test_a_sum_does_if_no_period_ends_before_an_older(conn: Conn, how: str) -> None:
    old, new = (SOONER, LATER) if how == "moves later" else (LATER, SOONER)
    customer = Customer(conn, 100).define(storage="unlogged", keep=None, anchor=old)
    customer.consume(10)
    if how == "is reset first":
        customer.reset()
    assert customer.define(storage="unlogged", keep=None, anchor=new).consume(1)["allowed"]
    assert durable(conn) == [], "an account would be logged"


@pytest.mark.parametrize("keep", [None, "1 year"])
@pytest.mark.parametrize("in_one_transaction", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_random_moves_agree_with_a_list_of_charges(
    conn: Conn, seed: int, in_one_transaction: bool, keep: str | None
) -> None:
    chance = random.Random(seed)
    storage = chance.choice(["logged", "unlogged"])
    Customer(conn).define(storage=storage, keep=keep, period="day", anchor="$.since")
    if in_one_transaction:
        conn.execute("BEGIN")
    for key in range(8):
        charges: list[tuple[datetime, int]] = []
        now, anchor = T0, T0
        for _ in range(25):
            now += timedelta(hours=chance.choice([0, 1, 3, 7]))
            if chance.random() < 0.3:
                anchor = T0 + timedelta(hours=chance.randrange(24))
            end = now + timedelta(days=1) - (now - anchor) % timedelta(days=1)
            cost, is_undone = chance.randint(1, 8), chance.random() < 0.2
            conn.at(now)
            with conn.transaction(force_rollback=is_undone):
                context = {"id": key, "limit": 20, "since": anchor.isoformat()}
                decision: Any = conn.consume("r", context, cost)
            charges = [charge for charge in charges if charge[0] > now]
            times = sorted([now, *(until for until, _ in charges)])
            fits_at = next(at for at in times if used_at(charges, at) + cost <= 20)
            assert decision["allowed"] == (fits_at == now)
            assert decision["available_at"] == fits_at.isoformat()
            after = [*charges, (end, cost)] if decision["allowed"] else charges
            assert decision["remaining"] == 20 - used_at(after, now)
            assert decision["rules"][0]["refill_at"] == min(after)[0].isoformat()
            assert decision["reset_at"] == max(after)[0].isoformat()
            charges = charges if is_undone else after


def used_at(charges: list[tuple[datetime, int]], at: datetime) -> int:
    return sum(cost for until, cost in charges if until > at)
