"""The installed Python package, sync and async, on a database that has rules.sql."""

import asyncio
import os
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace
from typing import Any
from uuid import UUID, uuid4

import psycopg
import pytest
from psycopg.rows import dict_row

from harness import Conn, Database, eventually, in_parallel
from harness.calls import left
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
            await limiter.consume("thousand", ANN)
            many = await asyncio.gather(*(limiter.consume("thousand", ANN) for _ in range(100)))
        assert [decision.remaining for decision in many] == list(range(998, 898, -1))

    asyncio.run(main())
    assert batches(client_conn) == [1, 100]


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
            users = ["ann", "\0", "ann", None, "\ud800", "ann"]
            return await asyncio.gather(*(outcome(limiter, user) for user in users))

    assert asyncio.run(main()) == [2, "22P05", 1, "22023", "22P02", 0]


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


def test_reserve_then_settle(limiter: RateLimiter, client_conn: Conn) -> None:
    with limiter.reserve("thousand", ANN, cost=100) as reservation:
        assert left(client_conn, ANN, "thousand") == 900
        assert reservation.settle(cost=10.5) == "settled"
    assert left(client_conn, ANN, "thousand") == 989.5

    with pytest.raises(KeyError), limiter.reserve("thousand", ANN, cost=100):
        raise KeyError
    assert left(client_conn, ANN, "thousand") == 989.5

    with limiter.reserve("thousand", ANN, cost=100):
        pass
    assert left(client_conn, ANN, "thousand") == 889.5

    with pytest.raises(RateLimitError), limiter.reserve("thousand", ANN, cost=100) as reservation:
        reservation.settle(cost=-1)
    assert left(client_conn, ANN, "thousand") == 789.5

    with pytest.raises(RateLimitExceeded), limiter.reserve("thousand", ANN, cost=800):
        pytest.fail("the block ran")

    priced = {"user": {"id": 7}, "price": 1}
    with limiter.reserve("priced", priced) as reservation:
        reservation.settle({"price": 0.25})
    assert client_conn.peek("priced", priced)["remaining"] == 2.5


def test_a_cancelled_task_cancels_its_reservation(client_db: Database, client_conn: Conn) -> None:
    async def main() -> None:
        async with AsyncRateLimiter(client_db.dsn, **PATIENT) as limiter:
            async with limiter.reserve("thousand", ANN, cost=100) as reservation:
                await reservation.settle(cost=1)
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(None) as timeout:
                    async with limiter.reserve("thousand", ANN, cost=100):
                        timeout.reschedule(0)
                        await asyncio.Event().wait()

    asyncio.run(main())
    assert left(client_conn, ANN, "thousand") == 999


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


def test_a_call_that_is_late_before_it_leaves_is_not_charged(
    client_db: Database, client_conn: Conn
) -> None:
    async def main() -> None:
        async with AsyncRateLimiter(client_db.dsn, timeout=0.3) as limiter:
            call = asyncio.create_task(limiter.consume("three", ANN))
            await asyncio.sleep(0)
            time.sleep(0.3)  # The application holds up the event loop.
            with pytest.raises(RateLimitUnavailable):
                await call

    asyncio.run(main())
    assert left(client_conn, ANN, "three") == 3


def test_a_call_ends_when_the_limiters_tasks_are_cancelled(
    client_db: Database, client_conn: Conn
) -> None:
    async def main() -> None:
        async with AsyncRateLimiter(client_db.dsn, schema="spy", **PATIENT) as limiter:
            call = asyncio.create_task(limiter.consume("three", ANN))
            while not client_conn.one("TABLE spy.waiting"):
                await asyncio.sleep(0.01)
            for task in asyncio.all_tasks() - {call, asyncio.current_task()}:
                task.cancel()
            with pytest.raises(RateLimitUnavailable, match="cancelled"):
                await call

    client_conn.execute("SELECT pg_advisory_lock(1)")
    asyncio.run(main())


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
