"""The installed Python package, sync and async, on a database that has rules.sql."""

import asyncio
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace
from typing import Any
from uuid import UUID, uuid4

import psycopg
import pytest
from psycopg.rows import dict_row

from harness import Conn, Database, Server, eventually, in_parallel
from harness.calls import left
from harness.packages import load_client_rules
from harness.pgbouncer import pgbouncer
from pg_rate_limit import (
    AsyncRateLimiter,
    RateLimiter,
    RateLimitError,
    RateLimitExceeded,
    RateLimitUnavailable,
)

ANN = {"user": "ann"}
PATIENT: dict[str, Any] = {"timeout": 20}


@pytest.fixture
def client_conn(client_db: Database) -> Conn:
    return client_db.connect()


@pytest.fixture
def limiter(client_db: Database) -> Iterator[RateLimiter]:
    with RateLimiter(client_db.dsn, brief=False, **PATIENT) as limiter:
        yield limiter


def batches(admin: Conn) -> list[int]:
    return [size for (size,) in admin.rows("SELECT size FROM spy.batches ORDER BY id")]


def test_takes_floats_uuids_and_plain_objects(limiter: RateLimiter) -> None:
    @dataclass
    class User:
        id: UUID
        joined: datetime

    user = User(uuid4(), datetime.now(UTC))
    decision = limiter.consume("three", {"user": user.id}, cost=0.1)
    assert (decision.remaining, decision.rules[0]["key"]) == (2.9, str(user.id))
    context = SimpleNamespace(user=user, price=Decimal("0.25"))
    assert limiter.consume("priced", context).remaining == 2.5
    assert not limiter.consume("three", ANN, cost=Decimal("3.000001"))
    with pytest.raises(TypeError, match="cannot hold a socket"), socket.socket() as value:
        limiter.consume("three", {"user": value})


def test_a_lone_call_goes_alone_and_concurrent_ones_together(
    client_db: Database, client_conn: Conn
) -> None:
    async def main() -> None:
        async with AsyncRateLimiter(client_db.dsn, schema="spy", **PATIENT) as limiter:
            many = await asyncio.gather(*(limiter.consume("thousand", ANN) for _ in range(100)))
        assert {decision.remaining for decision in many} == set(range(900, 1000))

    asyncio.run(main())
    assert sorted(batches(client_conn)) == [1, 99]


def test_threads_that_wait_go_together_and_need_no_other_thread(
    client_db: Database, client_conn: Conn
) -> None:
    client_conn.execute("SELECT pg_advisory_lock(1)")
    threads_before = threading.active_count()
    with (
        RateLimiter(client_db.dsn, schema="spy", **PATIENT) as limiter,
        ThreadPoolExecutor(12) as pool,
    ):
        calls = [pool.submit(limiter.consume, "thousand", ANN) for _ in range(12)]
        eventually(lambda: client_conn.one("TABLE spy.waiting") == 2)
        eventually(lambda: all(call.running() for call in calls))
        time.sleep(0.2)
        assert threading.active_count() <= threads_before + 12
        client_conn.execute("SELECT pg_advisory_unlock(1)")
        assert sorted(call.result().remaining or 0 for call in calls) == list(range(988, 1000))
    assert len(batches(client_conn)) == 3


def test_each_waiting_thread_times_out_and_a_later_one_is_answered(
    client_db: Database, client_conn: Conn
) -> None:
    client_conn.execute("SELECT pg_advisory_lock(1)")
    options: dict[str, Any] = {"timeout": 0.3, "allow_when_unavailable": True}
    with RateLimiter(client_db.dsn, schema="spy", **options) as limiter:
        assert in_parallel(8, lambda _: limiter.consume("thousand", ANN).unavailable) == [True] * 8
        client_conn.execute("SELECT pg_advisory_unlock(1)")
        eventually(lambda: not limiter.consume("thousand", ANN).unavailable)


def test_a_call_larger_than_the_sockets_buffers_is_sent_whole(limiter: RateLimiter) -> None:
    assert limiter.consume("three", ANN | {"more": "x" * 8_000_000}).remaining == 2


def test_an_async_limiter_serves_one_event_loop_after_another(
    client_db: Database, client_conn: Conn
) -> None:
    limiter = AsyncRateLimiter(
        f"{client_db.dsn}?application_name=loops", max_connections=1, **PATIENT
    )

    async def main() -> None:
        await asyncio.gather(*(limiter.charge("thousand", ANN) for _ in range(3)))

    for _ in range(3):
        asyncio.run(main())
    assert left(client_conn, ANN, "thousand") == 991
    connections = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'loops'"
    eventually(lambda: client_conn.one(connections) == 1)


def test_threads_share_a_limiter_through_pgbouncer(client_db: Database, client_conn: Conn) -> None:
    with pgbouncer(client_db) as dsn, RateLimiter(dsn, **PATIENT) as limiter:

        def work(_: int) -> None:
            for _ in range(10):
                assert limiter.consume("thousand", ANN)
                with limiter.reserve("thousand", ANN, cost=9) as reservation:
                    reservation.settle(cost=2)

        in_parallel(8, work)
    assert left(client_conn, ANN, "thousand") == 1000 - 8 * 10 * 3


def test_a_bad_call_fails_alone_and_is_never_allowed(client_db: Database) -> None:
    async def outcome(limiter: AsyncRateLimiter, user: str | None) -> object:
        try:
            return (await limiter.consume("three", {"user": user})).remaining
        except RateLimitError as error:
            return error.sqlstate

    async def main() -> list[object]:
        async with AsyncRateLimiter(
            client_db.dsn, allow_when_unavailable=True, **PATIENT
        ) as limiter:
            # The first goes alone, and the others in one batch.
            users = ["bob", "ann", "\0", "ann", None, "\ud800", "ann"]
            return await asyncio.gather(*(outcome(limiter, user) for user in users))

    assert asyncio.run(main()) == [2, 2, "22023", 1, "22023", "22023", 0]


@pytest.mark.parametrize(
    ("encoding", "good", "bad"), [("WIN1252", "é", "\x81"), ("SQL_ASCII", "e", "é")]
)
def test_a_character_that_the_database_lacks_fails_one_call(
    shared_server: Server, encoding: str, good: str, bad: str
) -> None:
    db = shared_server.create_database(options=f"ENCODING {encoding} LOCALE 'C' TEMPLATE template0")

    async def main() -> list[Any]:
        async with AsyncRateLimiter(load_client_rules(db).dsn, brief=False, **PATIENT) as limiter:
            users = ["alone", good, bad, good]
            calls = (limiter.consume("three", {"user": user}) for user in users)
            return await asyncio.gather(*calls, return_exceptions=True)

    _, first, failed, last = asyncio.run(main())
    db.drop()
    assert isinstance(failed, RateLimitError)
    assert (first.remaining, last.remaining, last.rules[0]["key"]) == (2, 1, good)


def test_a_denial_is_remembered_for_a_second_or_until_it_ends(
    client_db: Database, client_conn: Conn, monkeypatch: pytest.MonkeyPatch
) -> None:
    with RateLimiter(client_db.dsn, schema="spy", **PATIENT) as limiter:

        def sent(rule_set: str, at: float, cost: int = 1) -> int:
            monkeypatch.setattr("pg_rate_limit._async.time", SimpleNamespace(monotonic=lambda: at))
            before = len(batches(client_conn))
            limiter.consume(rule_set, ANN, cost=cost)
            return len(batches(client_conn)) - before

        assert [sent("once", at) for at in (0, 0, 0.999, 1)] == [1, 1, 0, 1]
        assert sent("once", 1, cost=0) == 1
        assert [sent("brief", at) for at in (0, 0, 0.0005, 0.001)] == [1, 1, 0, 1]


def test_a_future_slot_is_booked_only_when_asked_for(limiter: RateLimiter) -> None:
    assert [bool(limiter.consume("shaped", ANN)) for _ in range(2)] == [True, False]
    booked = limiter.consume("shaped", ANN, book=True)
    assert (booked.allowed, booked.retry_after) == (True, 0.01)


def test_only_the_callers_transaction_gives_a_charge_back(
    client_db: Database, limiter: RateLimiter
) -> None:
    with psycopg.connect(client_db.dsn, row_factory=dict_row) as conn:
        limiter.enforce("three", ANN)
        limiter.enforce("three", ANN, cost=2, transaction=conn)
        with pytest.raises(RateLimitExceeded):
            limiter.enforce("three", ANN, transaction=conn)
        conn.rollback()
    assert limiter.enforce("three", ANN).remaining == 1

    async def main() -> None:
        connecting = psycopg.AsyncConnection.connect(client_db.dsn)
        async with await connecting as conn, AsyncRateLimiter(client_db.dsn, **PATIENT) as limiter:
            assert (await limiter.enforce("three", ANN, transaction=conn)).remaining == 0
            await conn.rollback()
            assert await limiter.consume("three", ANN)

    asyncio.run(main())


def test_peek_charge_usage_and_reset(limiter: RateLimiter) -> None:
    peeked = limiter.peek("three", ANN, cost=3)
    assert (peeked.allowed, peeked.remaining, peeked.headers["X-RateLimit-Limit"]) == (True, 3, "3")
    assert limiter.charge("three", ANN, cost=4.5).remaining == 0
    assert not limiter.consume("three", ANN)
    [row] = limiter.usage("three", ANN)
    assert (row["rule"], row["key"], row["used"]) == ("three", "ann", 4.5)
    assert limiter.reset("three", ANN) == 1
    assert limiter.consume("three", ANN).remaining == 2
    with pytest.raises(RateLimitError, match="NUL"):
        limiter.peek("three\0 more", ANN)


def test_a_charge_counts_once_for_each_id_and_in_its_period(
    limiter: RateLimiter, client_conn: Conn
) -> None:
    first, again = (limiter.charge("monthly", ANN, cost=2, id="job") for _ in range(2))
    assert (first.repeat, again.repeat, again.remaining) == (False, True, 8)
    in_december = datetime.fromisoformat("2040-01-01 08:59+09:00")
    assert limiter.charge("monthly", ANN, cost=5, at=in_december).remaining == 8
    assert client_conn.rows("SELECT used FROM rl_history('monthly', %s)", ANN) == [(5,), (2,)]
    with pytest.raises(ValueError, match="time zone"):
        limiter.charge("monthly", ANN, at=in_december.replace(tzinfo=None))


def test_a_missing_extension_is_named(empty_db: Database) -> None:
    with (
        RateLimiter(empty_db.dsn, **PATIENT) as limiter,
        pytest.raises(RateLimitError, match="Create or update the extension"),
    ):
        limiter.consume("three", ANN)


@pytest.mark.skipif(not psycopg.capabilities.has_cancel_safe(), reason="it needs libpq 17")
def test_a_slow_database_is_left_with_no_waiting_backend_or_late_charge(
    client_db: Database, client_conn: Conn, caplog: pytest.LogCaptureFixture
) -> None:
    client_conn.execute("SELECT pg_advisory_lock(1)")
    with RateLimiter(
        client_db.dsn, schema="spy", timeout=0.3, allow_when_unavailable=True
    ) as limiter:
        decision = limiter.consume("three", ANN)
        assert decision.allowed and decision.unavailable
        assert "no answer within 0.3 s" in caplog.text
        eventually(lambda: client_conn.one("TABLE spy.waiting") == 0)
        client_conn.execute("SELECT pg_advisory_unlock(1)")
        assert left(client_conn, ANN, "three") == 3
        eventually(lambda: not limiter.consume("thousand", ANN).unavailable)


def test_a_server_that_never_answers_times_out() -> None:
    with socket.create_server(("127.0.0.1", 0)) as silent:
        dsn = f"postgresql://postgres@127.0.0.1:{silent.getsockname()[1]}"
        with RateLimiter(dsn, timeout=0.05) as limiter:
            with pytest.raises(RateLimitUnavailable):
                limiter.consume("three")
            with pytest.raises(RateLimitUnavailable), limiter.reserve("three"):
                pytest.fail("the block ran")
        with (
            RateLimiter(dsn, timeout=0.05, allow_when_unavailable=True) as limiter,
            limiter.reserve("three") as reservation,
        ):
            assert (reservation.decision.unavailable, reservation.settle(cost=1)) == (True, None)
            with pytest.raises(RateLimitUnavailable):
                limiter.charge("three", ANN)


def test_a_call_that_is_late_before_it_leaves_is_not_charged(
    client_db: Database, client_conn: Conn
) -> None:
    async def main() -> None:
        async with AsyncRateLimiter(client_db.dsn, timeout=0.3) as limiter:
            calls = [asyncio.create_task(limiter.consume("three", ANN)) for _ in range(2)]
            await asyncio.sleep(0)
            time.sleep(0.3)  # The application holds up the event loop.
            for call in calls:
                with pytest.raises(RateLimitUnavailable):
                    await call

    asyncio.run(main())
    assert left(client_conn, ANN, "three") == 3


def test_a_call_ends_when_the_limiters_tasks_are_cancelled(
    client_db: Database, client_conn: Conn
) -> None:
    async def main() -> None:
        async with AsyncRateLimiter(client_db.dsn, schema="spy", **PATIENT) as limiter:
            _, call = (asyncio.create_task(limiter.consume("three", ANN)) for _ in range(2))
            while client_conn.one("TABLE spy.waiting") < 2:
                await asyncio.sleep(0.01)
            for task in asyncio.all_tasks() - {call, asyncio.current_task()}:
                task.cancel()
            with pytest.raises(RateLimitUnavailable, match="cancelled"):
                await call

    client_conn.execute("SELECT pg_advisory_lock(1)")
    asyncio.run(main())
    if psycopg.capabilities.has_cancel_safe():
        eventually(lambda: client_conn.one("TABLE spy.waiting") == 0)


def test_a_frozen_backend_is_given_up(client_db: Database, client_conn: Conn) -> None:
    dsn = f"{client_db.dsn}?application_name=frozen"
    with RateLimiter(dsn, timeout=0.3, allow_when_unavailable=True) as limiter:
        eventually(lambda: not limiter.consume("thousand", ANN).unavailable)
        newest = "SELECT pid FROM pg_stat_activity WHERE application_name = 'frozen'"
        pid = client_conn.one(newest + " ORDER BY backend_start DESC")
        os.kill(pid, signal.SIGSTOP)
        try:
            assert limiter.consume("thousand", ANN).unavailable
            eventually(lambda: not limiter.consume("thousand", ANN).unavailable)
            limiter.close()
        finally:
            os.kill(pid, signal.SIGCONT)


def test_a_connection_that_was_closed_while_idle_fails_no_call(
    limiter: RateLimiter, client_conn: Conn
) -> None:
    limiter.enforce("three", ANN)
    client_conn.execute("""
        SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity
        WHERE datname = current_database() AND query LIKE 'SELECT rl_batch%'""")
    assert limiter.enforce("three", ANN).remaining == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_of_a_fork_has_connections_of_its_own(limiter: RateLimiter) -> None:
    limiter.enforce("three", ANN)
    if (child := os.fork()) == 0:
        try:
            os._exit(int(limiter.enforce("three", ANN).remaining == 1))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    assert limiter.enforce("three", ANN).remaining == 0
