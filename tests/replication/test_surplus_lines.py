"""What a subscriber stores for an account that may yet start is stored once, and stays small."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness import Conn, Server, eventually, raises
from harness.quotas import Customer, day
from harness.replication import PUBLISHER, SUBSCRIBER, Link
from harness.storage import journaled, stall, wait_until_saved

from .two_sides import cut_over, on_day, subscribed

CHARGE_KEYS = """SELECT count(rl_consume('r', jsonb_build_object('id', key, 'limit', 100)))
                 FROM generate_series(%s::int, %s::int) key"""


def configure(conn: Conn, name: str, value: str) -> None:
    conn.execute("LOAD 'rate_limit'")
    conn.execute(f"ALTER SYSTEM SET {name} = '{value}'")
    conn.execute("SELECT pg_reload_conf()")
    eventually(lambda: conn.one("SELECT current_setting(%s)", name) == value)


def await_wait(link: Link, conn: Conn, event: str) -> None:
    is_waiting = "SELECT wait_event = %s FROM pg_stat_activity WHERE pid = %s"
    eventually(lambda: link.subscriber.one(is_waiting, event, conn.info.backend_pid))


@contextmanager
def committing(link: Link, conn: Conn, wait_event: str) -> Iterator[None]:
    """The commit waits throughout, and must succeed once the body has let it go on."""
    with ThreadPoolExecutor() as pool:
        commit = pool.submit(conn.execute, "COMMIT")
        await_wait(link, conn, wait_event)
        yield
        commit.result()


@contextmanager
def waiting_for_a_standby(link: Link, conn: Conn) -> Iterator[None]:
    link.subscriber.execute("SET synchronous_commit = local")
    conn.execute("SET synchronous_commit = on")
    configure(link.subscriber, "synchronous_standby_names", "absent")
    # The checkpointer tells the other processes, and has read the setting before it takes this on.
    link.subscriber.execute("CHECKPOINT")
    with committing(link, conn, "SyncRep"):
        try:
            yield
        finally:
            configure(link.subscriber, "synchronous_standby_names", "")


def test_a_plain_quota_keeps_two_small_rows_and_no_history(link: Link) -> None:
    _, new = subscribed(link)
    new.define(keep=None, period="day")
    sizes = []
    for first in (0, 40):
        for hour in range(first * 24, (first + 40) * 24, 8):
            on_day(link, hour / 24)
            new.consume(1)
        wait_until_saved(link.subscriber)
        rows = link.subscriber.rows("SELECT length(state) FROM rate_limit.logged_counters")
        sizes.append(sum(size for (size,) in rows))
        assert (len(rows), link.subscriber.one("SELECT count(*) FROM rate_limit.journal")) == (2, 0)
    assert sizes[0] == pytest.approx(sizes[1], rel=0.05)
    assert new.bills() == []


@pytest.mark.parametrize("has_entry", [False, True])
def test_an_erasure_takes_only_the_earlier_charges(link: Link, has_entry: bool) -> None:
    old, new = subscribed(link)
    new.consume(34)
    if has_entry:
        # With no subscription, the worker loads the account to fold it.
        with stall(link.target):
            new.consume(1)
            cut_over(link)
        wait_until_saved(link.subscriber)
        link.subscriber.execute(f"""
            CREATE SUBSCRIPTION {link.source.name} CONNECTION '{link.source.dsn}'
            PUBLICATION everything WITH (copy_data = false)""")
    link.subscriber.one("SELECT rl_forget('r', %s)", new.key)
    with stall(link.target):
        new.consume(3)
    wait_until_saved(link.subscriber)
    old.define().consume(5)
    cut_over(link)
    assert (new.consume(1)["remaining"], new.bills()) == (91, [(9, 0, 0)])


def test_a_charge_that_is_open_as_the_account_arrives(link: Link) -> None:
    old, new = subscribed(link)
    with link.target.connect() as other, other.transaction():
        new.on(other).consume(4)
        old.define().consume(30)
        link.send()
    link.cut_over()
    assert (new.consume(1)["remaining"], new.bills()) == (65, [(35, 0, 0)])


@pytest.mark.parametrize("begin", ["BEGIN", "BEGIN READ ONLY", "BEGIN; TABLE rate_limit.journal"])
def test_it_cannot_commit_after_the_cutover(link: Link, begin: str) -> None:
    old, new = subscribed(link)
    with link.target.connect() as other:
        other.execute(begin)
        new.on(other).consume(4)
        old.define().consume(30)
        cut_over(link)
        with raises("25006", "after the cutover"):
            other.execute("COMMIT")
        assert (new.on(other).consume(4)["remaining"], new.bills()) == (66, [(34, 0, 0)])


def test_nor_if_the_cutover_comes_while_it_waits_to_write(link: Link) -> None:
    old, new = subscribed(link)
    other, locker = link.target.connect(), link.target.connect()
    other.execute("BEGIN")
    new.on(other).consume(4)
    old.define().consume(30)
    link.send()
    locker.execute("BEGIN; LOCK rate_limit.journal IN SHARE MODE")
    with raises("25006", "after the cutover"), committing(link, other, "relation"), locker:
        link.cut_over()
    assert new.bills() == [(30, 0, 0)]


def test_nor_if_a_call_takes_up_the_account_in_the_middle_of_the_commit(link: Link) -> None:
    old, new = subscribed(link)
    new.consume(2)
    wait_until_saved(link.subscriber)
    other, locker, caller = (link.target.connect() for _ in range(3))
    other.execute("BEGIN")
    new.on(other).consume(4)
    old.define("attempts").consume(30)
    link.send()
    # The commit waits for this index after its check, and the call with the entry pinned.
    locker.execute("BEGIN; ALTER INDEX rate_limit.journal_pkey SET TABLESPACE pg_default")
    with ThreadPoolExecutor() as pool:
        with raises("25006", "after the cutover"), committing(link, other, "relation"), locker:
            link.cut_over()
            call = pool.submit(new.on(caller).consume, 1)
            await_wait(link, caller, "relation")
        # The call may have given way too.
        used = 32 if call.exception() else 33
    assert (new.consume(1)["remaining"], new.bills()) == (99 - used, [(used + 1, 0, 0)])


def test_a_commit_that_is_written_but_not_yet_visible_at_the_cutover(link: Link) -> None:
    old, new = subscribed(link)
    other = link.target.connect()
    other.execute("BEGIN")
    new.on(other).consume(4)
    old.define().consume(30)
    link.send()
    with waiting_for_a_standby(link, other):
        link.cut_over()
        with raises("25006", "still being committed"):
            new.consume(1)
    assert (new.consume(2)["remaining"], new.bills()) == (64, [(36, 0, 0)])
    link.crash_subscriber()
    assert new.on(link.subscriber).bills() == [(36, 0, 0)]


def test_a_commit_that_helps_and_waits_for_a_standby_takes_few_stripes(link: Link) -> None:
    configure(link.subscriber, "rate_limit.max_workers", "0")
    subscribed(link)
    with stall(link.target):
        link.subscriber.one(CHARGE_KEYS, 1, 3000)
    other = link.target.connect()
    other.execute("BEGIN")
    # So many changes have their commit help, and give it five stripes for each kind of row.
    other.one(CHARGE_KEYS, 1, 128)
    with waiting_for_a_standby(link, other):
        stripes = "SELECT count(*) FROM pg_locks WHERE pid = %s AND locktype = 'advisory'"
        assert 1 <= link.subscriber.one(stripes, other.info.backend_pid) <= 30


def test_a_fold_that_found_its_stripe_taken_comes_again(link: Link) -> None:
    subscribed(link)
    link.subscriber.one(CHARGE_KEYS, 1, 10)
    wait_until_saved(link.subscriber)
    with link.target.connect() as other, other.transaction():
        for key in range(1, 11):
            other.one("SELECT rl_forget('r', %s)", {"id": key})
        link.subscriber.one(CHARGE_KEYS, 1, 200)
        eventually(lambda: journaled(link.subscriber) < 200)
    eventually(lambda: journaled(link.subscriber) == 0)


def test_a_former_subscriber_loses_no_attempt_to_its_own_cleanup(link: Link) -> None:
    configure(link.subscriber, "rate_limit.max_workers", "0")
    _, new = subscribed(link, "attempts")
    link.subscriber.one(CHARGE_KEYS, 1, 200)
    cut_over(link)
    new.define("attempts", keep="1 day")
    for _ in range(2):
        link.subscriber.one(CHARGE_KEYS, 1, 200)
    # Cleanup goes by the real clock.
    link.subscriber.execute("UPDATE rate_limit.logged_counters SET expires_at = now()")
    on_day(link, 100)
    cleaner = link.target.connect()
    cleaner.at(day(100))
    cleaner.execute("BEGIN; INSERT INTO orders DEFAULT VALUES")
    cleaner.one(CHARGE_KEYS, 1001, 1200)
    with waiting_for_a_standby(link, cleaner):
        link.subscriber.one(CHARGE_KEYS, 1, 200)
    assert {Customer(link.subscriber, 100, key).left() for key in range(1, 201)} == {99}


def test_the_publisher_was_once_a_subscriber() -> None:
    with (
        Server(PUBLISHER) as one,
        Server(PUBLISHER | SUBSCRIBER) as two,
        Server(SUBSCRIBER) as three,
    ):
        first = Link(one.create_database(), two.create_database())
        _, old = subscribed(first)
        with stall(first.target):
            for number in [0, 1]:
                on_day(first, number)
                old.consume(5)
            cut_over(first)
        wait_until_saved(first.subscriber)
        first.subscriber.execute("DROP TABLE orders")

        second = Link(first.target, three.create_database())
        second.subscribe()
        old, new = old.on(second.publisher), old.on(second.subscriber)
        for number in [2, 3]:
            on_day(second, number)
            new.consume(17)
            wait_until_saved(second.subscriber)
        on_day(second, 4)
        old.define().consume(5)
        cut_over(second)
        assert new.bills() == [(49, 0, 0)]
