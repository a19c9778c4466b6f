"""Reservations of the installed Python package."""

import asyncio
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import pytest

from harness import Conn, Database, eventually
from harness.network import network_to
from harness.python_apps import load_python_rules
from pg_rate_limit import (
    AsyncRateLimiter,
    RateLimiter,
    RateLimitError,
    RateLimitExceeded,
    ReservationClosed,
)

ANN = {"user": "ann"}


@pytest.fixture
def reserver(db: Database) -> Iterator[RateLimiter]:
    with RateLimiter(load_python_rules(db).dsn, timeout=20) as limiter:
        yield limiter


def used(conn: Conn) -> tuple[Any, ...]:
    """Tokens and slots."""
    return tuple(rule["used"] for rule in conn.peek("llm", ANN, 0)["rules"])


def expire(conn: Conn, reserver: RateLimiter) -> None:
    """Moves the clock of the limiter's next connection past every ttl."""
    conn.execute(f"ALTER DATABASE {conn.info.dbname} SET rate_limit.now = '2040-01-01 01:00Z'")
    reserver.close()


def test_only_settling_or_cancelling_changes_the_estimate(
    reserver: RateLimiter, conn: Conn
) -> None:
    with reserver.reserve("llm", ANN, cost=100) as reservation:
        assert used(conn) == (100, 1)
        assert reservation.settle(cost=10.5) == "settled"
    assert used(conn) == (10.5, 0)

    with reserver.reserve("llm", ANN, cost=100) as reservation:
        assert reservation.cancel() == "cancelled"
    assert used(conn) == (10.5, 0)

    with pytest.raises(KeyError), reserver.reserve("llm", ANN, cost=100):
        raise KeyError
    assert used(conn) == (110.5, 0)

    with reserver.reserve("llm", ANN, cost=100):
        pass
    assert used(conn) == (210.5, 0)

    with pytest.raises(RateLimitError), reserver.reserve("llm", ANN, cost=100) as reservation:
        reservation.settle(cost=-1)
    assert used(conn) == (310.5, 0)

    with pytest.raises(RateLimitExceeded):
        reserver.reserve("llm", ANN, cost=4800)


def test_settling_by_context(reserver: RateLimiter, conn: Conn) -> None:
    priced = {"user": {"id": 7}, "price": 1}
    reserver.reserve("priced", priced).settle({"price": 0.25})
    assert conn.peek("priced", priced)["remaining"] == 2.5


@pytest.mark.parametrize("rule_set", ["thousand", "web"])
def test_a_late_settlement_corrects_the_amount(
    reserver: RateLimiter, conn: Conn, rule_set: str
) -> None:
    with reserver.reserve(rule_set, ANN, cost=3) as reservation:
        pass
    assert [reservation.settle(cost=1), reservation.settle(cost=1)] == ["settled", "repeat"]
    assert conn.peek(rule_set, ANN)["rules"][0]["used"] == 1


def test_a_settlement_that_changes_nothing_raises(reserver: RateLimiter, conn: Conn) -> None:
    with reserver.reserve("llm", ANN, cost=100) as freed:
        pass
    settled = reserver.reserve("llm", ANN, cost=100)
    settled.settle(cost=50)
    for reservation in (freed, freed, settled):
        with pytest.raises(ReservationClosed, match="changed nothing"):
            reservation.settle(cost=1)
    with pytest.raises(ReservationClosed):
        settled.cancel()

    expired = reserver.reserve("tokens", ANN, cost=100)
    expire(conn, reserver)
    with pytest.raises(ReservationClosed, match="has expired"):
        expired.settle(cost=1)
    assert used(conn) == (250, 0)


def test_extend(reserver: RateLimiter, conn: Conn) -> None:
    kept, lost = (reserver.reserve("slot", {"user": user}, ttl=60) for user in ("ann", "bob"))
    assert kept.extend(timedelta(hours=2))
    expire(conn, reserver)
    assert [kept.extend(), lost.extend()] == [True, False]
    kept.settle()
    assert [kept.extend(), kept.lost, lost.lost] == [False, False, True]


def test_a_block_that_cannot_renew_learns_that_it_is_lost(live_db: Database) -> None:
    with (
        network_to(load_python_rules(live_db)) as network,
        RateLimiter(network.dsn, timeout=20) as limiter,
        limiter.reserve("slot", ANN, ttl=1) as reservation,
    ):
        assert not reservation.lost
        network.state = "fatal"
        eventually(lambda: reservation.lost)
        network.state = "up"
    assert reservation.lost


def test_reserve_waits_for_a_shapers_slot_however_short_the_ttl(live_db: Database) -> None:
    policy = {"algorithm": "shaping_leaky_bucket", "leak_rate": 10}
    live_db.connect().define("paced", [{"name": "pace", "key": "all", "policy": policy}])
    with RateLimiter(live_db.dsn, timeout=20) as limiter:
        start = time.monotonic()
        limiter.consume("paced", cost=15)
        reservation = limiter.reserve("paced", ttl=1)
        assert time.monotonic() - start >= 1.5
        assert reservation.settle(cost=1) == "settled"


@pytest.mark.parametrize("when", ["inside", "while reserving"])
def test_a_cancelled_task_pays_the_estimate_and_frees_its_slot(
    db: Database, conn: Conn, when: str
) -> None:
    async def main() -> None:
        async with AsyncRateLimiter(load_python_rules(db).dsn, timeout=20) as limiter:
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(None if when == "inside" else 0) as timeout:
                    async with limiter.reserve("llm", ANN, cost=100):
                        assert when == "inside"
                        timeout.reschedule(0)
                        await asyncio.Event().wait()

    asyncio.run(main())
    assert used(conn) == (100, 0)
