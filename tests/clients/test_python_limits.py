"""The storage for `limits`, alone and under slowapi and Flask-Limiter."""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import limits
import limits.aio
import pytest
from limits.errors import StorageError
from limits.storage import storage_from_string
from limits.strategies import STRATEGIES

from harness import Database, free_port
from harness.http import fetch
from harness.packages import PYTHON_ENDS
from harness.python_apps import python_app
from pg_rate_limit import STORES_SQL, RateLimitError
from pg_rate_limit.limits import AsyncPostgresStorage, PostgresStorage

#: Headers that hold a time.
TIMES = ("x-ratelimit-reset", "retry-after")
THREE_A_DAY = limits.parse("3/day")


@pytest.fixture
def stores_db(live_db: Database) -> Database:
    live_db.connect().execute(STORES_SQL)
    return live_db


def answers(url: str, path: str) -> tuple[list[Any], list[int]]:
    """What four requests get, and apart from that the times in their headers."""
    rest, times = [], []
    for _ in range(4):
        reply = fetch(url, "GET", path, headers={"X-User": "ann"})
        headers = {name.lower(): value for name, value in reply.headers.items()}
        times += [int(float(headers.pop(name))) for name in TIMES]
        del headers["date"]
        rest.append((reply.status, headers, reply.text))
    return rest, times


@pytest.mark.parametrize("end", PYTHON_ENDS)
@pytest.mark.parametrize("host", ["slowapi", "flask"])
def test_a_host_answers_as_on_its_own_storage_and_is_exact_over_two_processes(
    stores_db: Database, host: str, end: str
) -> None:
    with (
        python_app(end, "hosts.py", host, stores_db.dsn) as first,
        python_app(end, "hosts.py", host, stores_db.dsn) as second,
        ThreadPoolExecutor(16) as clients,
    ):

        def status(url: str) -> int:
            return fetch(url, "GET", f"/postgres/{strategy}/many", headers={"X-User": "bob"}).status

        for strategy in STRATEGIES:
            start = time.monotonic()
            theirs, their_times = answers(first, f"/memory/{strategy}/few")
            ours, our_times = answers(first, f"/postgres/{strategy}/few")
            assert ours == theirs
            assert [answer[0] for answer in ours] == [200, 200, 429, 429]
            assert our_times == pytest.approx(their_times, abs=time.monotonic() - start + 1)
            assert Counter(clients.map(status, [first, second] * 16)) == {200: 20, 429: 12}


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_strategy_tests_clears_and_resets(stores_db: Database, name: str) -> None:
    storage = storage_from_string(stores_db.dsn, timeout=20)
    assert isinstance(storage, PostgresStorage) and storage.check()
    strategy, key = STRATEGIES[name](storage), "/é\0\ud800"

    def remaining() -> int:
        return strategy.get_window_stats(THREE_A_DAY, key).remaining

    assert remaining() == 3
    assert strategy.hit(THREE_A_DAY, key, cost=2)
    assert [strategy.test(THREE_A_DAY, key, cost=cost) for cost in (1, 2)] == [True, False]
    strategy.clear(THREE_A_DAY, key)
    assert remaining() == 3
    assert not strategy.hit(THREE_A_DAY, key, cost=4)
    strategy.hit(THREE_A_DAY, key)
    storage.reset()
    assert remaining() == 3


def test_the_previous_window_weighs_as_in_memory(
    stores_db: Database, monkeypatch: pytest.MonkeyPatch
) -> None:
    midnight = time.time() // 86400 * 86400

    def life(uri: str) -> list[object]:
        strategy, seen = STRATEGIES["sliding-window-counter"](storage_from_string(uri)), []
        for hours in (1, 2, 3, 4, 25, 26, 33, 34, 41, 47):
            monkeypatch.setattr(time, "time", lambda now=midnight + 3600 * hours: now)
            hit = strategy.hit(THREE_A_DAY, "ann")
            reset, remaining = strategy.get_window_stats(THREE_A_DAY, "ann")
            seen.append((hit, round(reset), remaining))
        return list(seen)

    assert life(stores_db.dsn) == life("memory://")


def test_async_strategies_are_exact(stores_db: Database) -> None:
    async def allowed(name: str) -> int:
        storage = storage_from_string(f"async+{stores_db.dsn}", timeout=20)
        assert isinstance(storage, AsyncPostgresStorage)
        strategy = limits.aio.strategies.STRATEGIES[name](storage)
        hits = await asyncio.gather(*(strategy.hit(THREE_A_DAY, name) for _ in range(12)))
        assert (await strategy.get_window_stats(THREE_A_DAY, name)).remaining == 0
        return sum(hits)

    assert [asyncio.run(allowed(name)) for name in STRATEGIES] == [3, 3, 3]


def test_the_error_says_what_to_run(db: Database) -> None:
    conn = db.connect()
    conn.execute("CREATE ROLE your_role LOGIN")
    storage = PostgresStorage(db.url("your_role"), timeout=20)
    key = THREE_A_DAY.key_for("ann")
    for unready in (PostgresStorage(db.dsn, timeout=20), storage):
        with pytest.raises(RateLimitError, match="To set up the store") as error:
            unready.incr(key, 86400)
    conn.execute(str(error.value).split("\n", 1)[1])
    assert storage.incr(key, 86400) == 1
    storage.clear(key)
    assert storage.get(key) == 0


def test_an_outage_is_a_failed_storage() -> None:
    storage = PostgresStorage(f"postgresql://127.0.0.1:{free_port()}", wrap_exceptions=True)
    assert not storage.check()
    with pytest.raises(StorageError):
        storage.incr("key", 1)
