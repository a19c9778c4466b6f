"""A subscriber has the publisher's usage, and its own."""

import pytest

from harness import eventually
from harness.allocations import seats
from harness.calls import define, left, verdicts
from harness.replication import Link
from harness.rules import (
    COUNTING_ALGORITHMS,
    Json,
    bucket,
    counter,
    fixed,
    log,
    policies,
    quota,
    rule,
)
from harness.storage import stored, wait_until_saved

POLICIES = {"quota": quota(100), "bucket": bucket(100, per="1 day")}


def define_each(link: Link) -> None:
    for name, policy in POLICIES.items():
        link.publisher.define(name, [rule(policy)])
    link.subscribe()


def test_what_a_subscriber_has_cached_follows_records_and_folds(link: Link) -> None:
    define_each(link)
    for name in POLICIES:
        link.publisher.consume(name, cost=10)
        link.catch_up()
        assert left(link.subscriber, rule_set=name) == 90
        assert link.subscriber.consume(name, cost=100)["remaining"] == 90
        link.publisher.consume(name, cost=80)
        link.catch_up()
        assert link.subscriber.consume(name, cost=100)["remaining"] == 10
    wait_until_saved(link.publisher)
    link.cut_over()
    assert [link.subscriber.consume(name)["remaining"] for name in POLICIES] == [9, 9]


def test_a_block_arrives_where_calls_have_seen_none(link: Link) -> None:
    define(link.publisher, quota(100))
    link.subscribe()
    assert link.subscriber.allow("r")
    link.publisher.one("SELECT rl_block('r', '{}', '1 hour', 'n')")
    link.send()
    assert not link.subscriber.allow("r")


def test_what_a_hosted_commit_gave_back_is_charged_again_after_a_cutover(link: Link) -> None:
    write = """SELECT rate_limit.relayed_write('r', %s::jsonb, %s::jsonb, false, NULL,
                                               %s::jsonb, %s, '{}')"""
    row = '{"account": 1, "bytes": 1}'
    link.publisher.define("r", [seats()])
    for _ in range(2):
        link.publisher.one(write, None, row, row, None)
    link.publisher.one(write, row, None, None, "copied")
    link.subscribe()
    link.publisher.one(write, row, None, None, "streamed")
    wait_until_saved(link.publisher)
    link.cut_over()
    link.subscriber.execute("""
        SELECT rate_limit.relayed_resolve('r', '{"copied": "aborted", "streamed": "aborted"}')""")
    assert link.subscriber.one("SELECT used FROM rl_key_usage('r', '1')") == 2


def test_a_key_that_the_subscriber_saved_first_stops_nothing(link: Link) -> None:
    define_each(link)
    for name in POLICIES:
        link.subscriber.consume(name, cost=5)
    wait_until_saved(link.subscriber)
    for name in POLICIES:
        link.publisher.consume(name, cost=30)
    link.catch_up()
    assert all(65 <= left(link.subscriber, rule_set=name) <= 70 for name in POLICIES)
    wait_until_saved(link.publisher)
    link.cut_over()
    assert left(link.subscriber, rule_set="quota") == 65
    # Of a bucket, the publisher's row wins.
    assert left(link.subscriber, rule_set="bucket") == 70


def test_a_charge_on_a_subscriber_that_is_behind_hides_none_of_the_publishers(link: Link) -> None:
    define_each(link)
    with link.target.connect() as lagging:
        with lagging.transaction():
            for name in POLICIES:
                lagging.consume(name, cost=5)
                link.publisher.consume(name, cost=30)
            link.catch_up()
        assert [left(lagging, rule_set=name) for name in POLICIES] == [65, 65]
    wait_until_saved(link.publisher)
    link.cut_over()
    assert [left(link.subscriber, rule_set=name) for name in POLICIES] == [65, 65]


def test_an_arrival_counts_while_a_transaction_here_holds_the_key(link: Link) -> None:
    for name, policy in policies(10, 86_400).items():
        link.publisher.define(name, [rule(policy)])
    link.subscribe()
    holder = link.target.connect()
    holder.execute("BEGIN")
    for name in COUNTING_ALGORITHMS:
        holder.consume(name)
        link.publisher.consume(name, cost=9)

    def admitting() -> list[str]:
        return [name for name in COUNTING_ALGORITHMS if link.subscriber.allow(name)]

    link.catch_up()
    assert admitting() == []
    wait_until_saved(link.publisher)
    link.cut_over()
    assert admitting() == []
    holder.execute("ROLLBACK")
    assert [admitting(), admitting()] == [COUNTING_ALGORITHMS, []]


def test_a_record_that_arrives_late_is_not_hidden_by_a_newer_one_made_here(link: Link) -> None:
    define_each(link)
    link.publisher.consume("bucket", cost=10)
    link.catch_up()
    # The subscriber leaves a counter's records alone for a while after one has arrived.
    with link.target.connect() as stall, stall.transaction():
        stall.execute("LOCK orders")
        with link.publisher.transaction():
            link.publisher.execute("INSERT INTO orders DEFAULT VALUES")
            link.publisher.consume("bucket", cost=30)
        assert link.subscriber.consume("bucket", cost=5)["remaining"] == 85
    link.catch_up()
    # The entry is read again only once the worker has let go of it.
    eventually(lambda: left(link.subscriber, rule_set="bucket") == 55)


@pytest.mark.parametrize("is_folded", [False, True])
def test_what_the_publisher_gives_back_counts_while_another_uses_the_entry(
    link: Link, is_folded: bool
) -> None:
    define(link.publisher, quota(5))
    link.subscribe()
    link.publisher.consume("r", cost=5)
    link.catch_up()
    with link.target.connect() as other, other.transaction():
        # A denial at a time that is set by hand keeps the entry pinned, and holds nothing.
        other.at("2041-01-01Z")
        assert not other.allow("r")
        link.publisher.one("SELECT rl_refund('r', '{}', 5)")
        if is_folded:
            wait_until_saved(link.publisher)
        link.cut_over()
        assert link.subscriber.consume("r")["remaining"] == 4


def test_what_no_record_has_is_not_given_back_while_another_uses_the_entry(link: Link) -> None:
    define(link.publisher, fixed(5, 86_400))
    link.subscribe()
    link.publisher.consume("r")
    link.catch_up()
    with link.target.connect() as other, other.transaction(), link.target.connect() as reader:
        other.at(1)
        assert not other.allow("r", cost=5)
        link.publisher.consume("r")
        link.cut_over()
        reader.execute("SET default_transaction_read_only = on")
        assert verdicts(reader, 4) == [True, True, True, False]
        eventually(lambda: reader.one("SELECT unsaved = 0 FROM rate_limit.health"))
        assert not reader.allow("r")


SUMS = {
    "fixed": fixed(1000, 86_400),
    "log": log(1000, 86_400),
    "counter": counter(1000, 86_400),
    "quota": quota(1000),
}


def test_a_subscriber_neither_loses_nor_doubles_usage(link: Link) -> None:
    """Of 1,000, the publisher takes 100 and the subscriber 2, four times in turn."""
    names = list(SUMS)
    for name in names:
        link.publisher.define(name, [rule(SUMS[name])])
    link.subscribe()
    reader = link.target.connect()
    # A read-only transaction's charge is saved at once, and the publisher's records with it.
    reader.execute("SET default_transaction_read_only = on")
    for turn in range(1, 5):
        for name in names:
            link.publisher.consume(name, cost=100)
        # The publisher's rows then arrive after the subscriber has written its own.
        with link.source.connect() as stall, stall.transaction():
            stall.execute("LOCK rate_limit.logged_counters IN SHARE MODE")
            link.catch_up()
            for name in names:
                link.subscriber.consume(name)
                reader.consume(name)
            eventually(lambda: reader.one("SELECT unsaved = 0 FROM rate_limit.health"))
        link.send()
        assert {left(reader, rule_set=name) for name in names} == {1000 - 102 * turn}
    link.cut_over()
    assert {left(reader, rule_set=name) for name in names} == {592}


@pytest.mark.parametrize("policy", POLICIES.values(), ids=list(POLICIES))
def test_what_a_subscriber_has_charged_never_counts_twice(link: Link, policy: Json) -> None:
    define(link.publisher, policy)
    link.subscribe()
    link.subscriber.consume("r", cost=50)
    wait_until_saved(link.subscriber)
    for turn in range(1, 4):
        link.publisher.consume("r")
        link.catch_up()
        link.subscriber.consume("r")
        link.send()
        assert left(link.subscriber) >= 50 - 2 * turn


def test_an_estimate_made_on_the_subscriber_does_not_stand_for_good(link: Link) -> None:
    define(link.publisher, fixed(1000, 86_400))
    link.subscribe()
    token = link.subscriber.one("SELECT rl_reserve('r', '{}', 100) ->> 'reservation'")
    wait_until_saved(link.subscriber)
    link.publisher.consume("r")
    link.send()
    link.subscriber.one("SELECT rl_settle(%s, cost => 10)", token)
    assert left(link.subscriber) == 989


def test_what_the_subscriber_saves_beside_an_estimate_stays(link: Link) -> None:
    define(link.publisher, fixed(1000, 86_400))
    link.subscribe()
    reserve = "SELECT rl_reserve('r', '{}', 1) ->> 'reservation'"
    token = link.subscriber.one(reserve)
    wait_until_saved(link.subscriber)
    with link.subscriber.transaction():
        link.subscriber.consume("r", cost=50)
        link.subscriber.one("SELECT rl_settle(%s, cost => 100)", token)
    wait_until_saved(link.subscriber)
    link.publisher.consume("r", cost=400)
    link.send()
    assert left(link.subscriber) == 450


def test_an_event_on_the_subscriber_hides_nothing_of_the_publishers(link: Link) -> None:
    define(link.publisher, fixed(1000, 86_400))
    link.subscribe()
    link.subscriber.one("SELECT rl_charge('r', '{}', 4, 'e')")
    wait_until_saved(link.subscriber)
    link.publisher.consume("r", cost=400)
    link.send()
    assert left(link.subscriber) == 596
    link.subscriber.one("SELECT rl_refund('r', '{}', id => 'e')")
    assert left(link.subscriber) == 600


def test_a_later_publisher_may_have_the_subscribers_charges_already(link: Link) -> None:
    define(link.publisher, quota(100), counts="attempts")
    link.subscribe()
    link.subscriber.consume("r", cost=50)
    wait_until_saved(link.subscriber)
    link.cut_over()
    link.publisher.consume("r", cost=51)
    wait_until_saved(link.publisher)
    link.subscriber.execute(f"""CREATE SUBSCRIPTION {link.source.name}
        CONNECTION '{link.source.dsn}' PUBLICATION everything WITH (copy_data = false)""")
    link.publisher.consume("r")
    link.send()
    assert left(link.subscriber) == 48


def test_a_call_on_a_subscribers_long_log_hides_no_charge_of_the_publishers(link: Link) -> None:
    publisher, subscriber = link.publisher, link.subscriber
    define(publisher, log(1000, "1 day"), counts="attempts")
    for second in range(200):
        publisher.at(second)
        publisher.consume("r")
    wait_until_saved(publisher)
    link.subscribe()
    subscriber.at(201)
    subscriber.consume("r")
    eventually(lambda: subscriber.one("SELECT unsaved = 0 FROM rate_limit.health"))
    publisher.at(202)
    publisher.consume("r", cost=700)
    wait_until_saved(publisher)
    link.catch_up()
    subscriber.at(203)
    assert left(subscriber) <= 100


@pytest.mark.parametrize("has_cut_over", [False, True])
def test_attempts_count_while_their_row_is_being_written(link: Link, has_cut_over: bool) -> None:
    define(link.publisher, quota(3), counts="attempts")
    link.publisher.consume("r")
    wait_until_saved(link.publisher)
    link.subscribe()
    if has_cut_over:
        link.cut_over()
    writer = link.target.connect()
    with writer.transaction(force_rollback=True):
        writer.execute("DELETE FROM rate_limit.logged_counters")
        assert verdicts(link.subscriber, 4) == [True, True, False, False]


@pytest.mark.parametrize("used", [1, 3])
def test_a_call_during_an_arrival_spoils_none_after_it(link: Link, used: int) -> None:
    define(link.publisher, quota(3), counts="attempts")
    link.publisher.consume("r", cost=used)
    wait_until_saved(link.publisher)
    link.subscribe()
    with link.target.connect() as stall, stall.transaction():
        stall.execute("LOCK orders")
        with link.publisher.transaction():
            link.publisher.execute("DELETE FROM rate_limit.logged_counters")
            link.publisher.execute("INSERT INTO orders DEFAULT VALUES")
        eventually(lambda: link.subscriber.one("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        assert not link.subscriber.allow("r", cost=3)
    link.catch_up()
    assert verdicts(link.subscriber, 5) == [True, True, True, False, False]


def test_a_row_that_the_subscriber_has_deleted_comes_back(link: Link) -> None:
    define(link.publisher, quota(100), counts="attempts")
    link.publisher.consume("r", cost=10)
    wait_until_saved(link.publisher)
    link.subscribe()
    link.subscriber.execute("UPDATE rate_limit.logged_counters SET expires_at = '2000-01-01'")
    link.subscriber.define("local", [rule(quota(1))])
    eventually(lambda: link.subscriber.consume("local") and stored(link.subscriber, "logged") == 0)

    link.publisher.consume("r", cost=20)
    link.send()
    assert left(link.subscriber) == 70


def test_a_reservation_with_the_same_id_is_the_publishers(link: Link) -> None:
    define(link.publisher, fixed(100, 86_400))
    link.subscribe()
    reserve = "SELECT rl_reserve('r', '{}', 10, id => 'job') ->> 'reservation'"
    link.subscriber.one(reserve)
    token = link.publisher.one(reserve)
    link.cut_over()
    assert link.subscriber.one(reserve) == token


def test_erasing_and_clearing_arrive(link: Link) -> None:
    define(link.publisher, quota(100), key="{id}")
    link.subscribe()
    for key in ("ann", "bob"):
        link.publisher.consume("r", {"id": key}, 10)
        link.catch_up()
        assert link.subscriber.consume("r", {"id": key}, 100)["remaining"] == 90
    link.publisher.one("SELECT rl_forget('r', %s)", {"id": "ann"})
    link.catch_up()
    assert link.subscriber.rows("SELECT key FROM rate_limit.usage") == [("bob",)]
    link.publisher.one("SELECT rl_clear('r')")
    link.catch_up()
    assert left(link.subscriber, {"id": "bob"}) == 100


def test_a_truncation_arrives(link: Link) -> None:
    define(link.publisher, quota(100))
    link.publisher.consume("r", cost=10)
    link.subscribe()
    assert link.subscriber.consume("r")["remaining"] == 89
    link.publisher.execute("TRUNCATE rate_limit.logged_counters")
    link.catch_up()
    assert left(link.subscriber) == 100


def test_replication_is_right_after_a_restore_with_disabled_triggers(link: Link) -> None:
    origin = link.target.server.create_database().freeze()
    with origin.connect() as conn:
        define(conn, quota(50))
        conn.consume("r", cost=5)
    dump = origin.run("pg_dump", "--data-only", "--disable-triggers")
    link.target.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", stdin=dump)
    assert link.subscriber.consume("r")["remaining"] == 44
    assert link.subscriber.rows("SELECT DISTINCT tgenabled FROM pg_trigger") == [("A",)]

    define(link.publisher, quota(100))
    link.subscribe()
    link.publisher.consume("r", cost=30)
    define(link.publisher, quota(200))
    link.send()
    assert 169 <= left(link.subscriber) <= 170
