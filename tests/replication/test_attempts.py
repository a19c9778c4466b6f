"""What a subscriber has charged in no transaction's record adds up with the publisher's charges."""

from contextlib import suppress

import psycopg
import pytest

from harness import Conn, eventually, in_parallel
from harness.calls import define, left
from harness.quotas import DAY, Customer
from harness.replication import Link
from harness.rules import Json, counter, fixed, log, quota
from harness.storage import stall, stored, wait_until_saved

LIMIT = 10_000
SUMS = {
    "fixed": fixed(LIMIT, 86_400),
    "log": log(LIMIT, 86_400),
    "counter": counter(LIMIT, 86_400),
    "quota": quota(LIMIT),
}
each_sum = pytest.mark.parametrize("policy", SUMS.values(), ids=list(SUMS))


def read_only(link: Link) -> Conn:
    reader = link.target.connect()
    reader.execute("SET default_transaction_read_only = on")
    return reader


def used_after_a_crash(link: Link) -> int:
    wait_until_saved(link.publisher)
    link.cut_over()
    eventually(lambda: link.subscriber.one("SELECT unsaved = 0 FROM rate_limit.health"))
    # The worker commits without waiting for the disk.
    link.subscriber.execute("CHECKPOINT")
    link.crash_subscriber()
    return LIMIT - int(left(link.subscriber))


@each_sum
@pytest.mark.parametrize("is_held", [False, True])
def test_charges_that_wait_to_be_saved_outlast_an_arrival(
    link: Link, policy: Json, is_held: bool
) -> None:
    define(link.publisher, policy)
    link.subscribe()
    reader, holder = read_only(link), link.target.connect()
    stalls = [stall(link.source), stall(link.target)]
    holder.execute("BEGIN")
    if is_held:
        holder.consume("r", cost=7)
    for turn in range(1, 4):
        for conn in (reader, link.publisher):
            conn.at(turn)
        assert reader.consume("r")["remaining"] == LIMIT - 7 * is_held - 101 * turn + 100
        link.publisher.consume("r", cost=100)
        link.catch_up()
    for conn in (*stalls, holder):
        conn.execute("COMMIT")
    assert used_after_a_crash(link) == 303 + 7 * is_held


@each_sum
@pytest.mark.parametrize("counts", ["commits", "attempts"])
def test_a_key_that_is_busy_on_both_sides_loses_none(link: Link, policy: Json, counts: str) -> None:
    define(link.publisher, policy, counts=counts)
    link.subscribe()
    conns = [link.publisher, link.subscriber, read_only(link), read_only(link)]

    def call(index: int) -> None:
        for _ in range(500):
            assert conns[index].allow("r")

    in_parallel(len(conns), call)
    assert used_after_a_crash(link) == 2000


@pytest.mark.parametrize("policy", [quota(LIMIT) | {"period": "day"}, SUMS["fixed"], SUMS["log"]])
@pytest.mark.parametrize("is_first", [False, True])
def test_unsaved_charges_end_with_their_period(link: Link, policy: Json, is_first: bool) -> None:
    define(link.publisher, policy)
    link.subscribe()
    reader, stalls = read_only(link), [stall(link.source), stall(link.target)]
    reader.consume("r", cost=50)
    for conn in (reader, link.publisher, link.subscriber):
        conn.at(DAY + 5)
    if is_first:
        link.subscriber.consume("r", cost=30)
    for _ in range(2):
        link.publisher.consume("r", cost=100)
        link.catch_up()
        reader.consume("r")
    for conn in stalls:
        conn.execute("COMMIT")
    wait_until_saved(link.publisher)
    link.cut_over()
    assert LIMIT - left(link.subscriber) == 202 + 30 * is_first


def test_a_load_that_is_cancelled_loses_none(link: Link) -> None:
    define(link.publisher, quota(LIMIT))
    link.subscribe()
    reader, stalls = read_only(link), [stall(link.source), stall(link.target)]
    reader.consume("r", cost=50)
    # So many records take a while to load.
    link.source.run("pgbench", "-n", "-t", "5000", "-f", "-", stdin="SELECT rl_allow('r');")
    link.catch_up()
    for milliseconds in (2, 4, 6):
        with suppress(psycopg.errors.QueryCanceled), reader.transaction():
            reader.execute(f"SET LOCAL statement_timeout = {milliseconds}")
            reader.peek("r")
    for conn in reversed(stalls):
        conn.execute("COMMIT")
    assert used_after_a_crash(link) == 5050


def test_reservations_that_count_attempts_add_up(link: Link) -> None:
    define(link.publisher, SUMS["fixed"], counts="attempts")
    link.subscribe()
    for _ in range(3):
        link.subscriber.one("SELECT rl_reserve('r', '{}', 7)")
        token = link.subscriber.one("SELECT rl_reserve('r', '{}', 5) ->> 'reservation'")
        link.publisher.one("SELECT rl_reserve('r', '{}', 100)")
        link.catch_up()
        link.subscriber.one("SELECT rl_cancel(%s)", token)
    assert used_after_a_crash(link) == 321


@pytest.mark.parametrize("commits", [False, True])
def test_one_that_is_saved_while_it_is_open_counts_once(link: Link, commits: bool) -> None:
    define(link.publisher, SUMS["fixed"], counts="attempts")
    link.subscribe()
    with link.target.connect() as other, other.transaction(force_rollback=not commits):
        other.one("SELECT rl_reserve('r', '{}', 7)")
        eventually(lambda: stored(link.subscriber, "logged"))
    link.publisher.one("SELECT rl_reserve('r', '{}', 100)")
    assert used_after_a_crash(link) == 107


def test_no_record_has_a_number_that_the_other_side_can_take(link: Link) -> None:
    define(link.publisher, quota(LIMIT))
    link.subscribe()
    # A subscriber's charge has a second record, with its surplus line.
    for conn, database, parities in [
        (link.subscriber, link.target, [(1,)] * 40),
        (link.publisher, link.source, [(0,)] * 20),
    ]:
        stall(database)
        for _ in range(20):
            conn.consume("r")
        assert conn.rows("SELECT sequence %% %s FROM rate_limit.journal", 2) == parities


def test_they_are_no_debt_if_the_plan_covered_them(link: Link) -> None:
    old = Customer(link.publisher).define("attempts", "logged", keep=None)
    link.subscribe()
    new = old.on(link.subscriber)
    for _ in range(3):
        new.consume(1)
        old.consume(2)
        link.send()
    link.cut_over()
    new.top_up(8)
    assert (new.left(), new.credit()) == (9, 8)
