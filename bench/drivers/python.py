"""Usage: python.py LIMITER IN_FLIGHT KEYS POSTGRES_URL REDIS_URL

Keeps so many calls in flight, in the turns of turns.py. Each limiter is a function of a key, which
gives something true if the call is allowed.
"""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from random import randrange
from time import perf_counter

import limits
import limits.aio
import psycopg

from pg_rate_limit import AsyncRateLimiter, RateLimiter

NAME, POSTGRES_URL, REDIS_URL = sys.argv[1], *sys.argv[4:]
IN_FLIGHT, KEYS = map(int, sys.argv[2:4])
#: The same as the rule that loads.py defines.
WINDOW = limits.RateLimitItemPerSecond(10**9, 300)


def sync_limiter() -> Callable[[int], object]:
    if NAME == "ours":
        ours = RateLimiter(POSTGRES_URL, timeout=30)
        return lambda id: ours.enforce("bench", {"id": id}).headers
    peer = limits.strategies.FixedWindowRateLimiter(limits.storage.RedisStorage(REDIS_URL))
    if NAME == "hit":
        return lambda id: peer.hit(WINDOW, str(id))
    return lambda id: peer.hit(WINDOW, str(id)) and peer.get_window_stats(WINDOW, str(id))


async def async_limiter() -> Callable[[int], Awaitable[object]]:
    if NAME == "async-ours":
        ours = AsyncRateLimiter(POSTGRES_URL, timeout=30)

        async def headers(id: int) -> object:
            return (await ours.enforce("bench", {"id": id})).headers

        return headers
    if NAME == "async-psycopg":
        conn = await psycopg.AsyncConnection.connect(POSTGRES_URL, autocommit=True)

        async def query(id: int) -> object:
            calls = json.dumps([{"rule_set": "bench", "context": {"id": id}, "headers": True}])
            cursor = await conn.execute("SELECT rl_batch_text(%s, true)", [calls], prepare=True)
            [(answers,)] = await cursor.fetchall()
            return json.loads(answers)[0]["headers"]

        return query
    storage = limits.aio.storage.RedisStorage(f"async+{REDIS_URL}", implementation="redispy")
    peer = limits.aio.strategies.FixedWindowRateLimiter(storage)
    return lambda id: peer.hit(WINDOW, str(id))


def report(start: float, latencies: list[float]) -> None:
    print(perf_counter() - start, flush=True)
    print(" ".join(map(str, latencies)), flush=True)


def play_sync() -> None:
    call = sync_limiter()
    for seconds in map(float, sys.stdin):
        start, latencies = perf_counter(), []
        while (before := perf_counter()) < start + seconds:
            assert call(randrange(KEYS))
            latencies.append(perf_counter() - before)
        report(start, latencies)


async def play_async() -> None:
    call = await async_limiter()

    async def caller(end: float, latencies: list[float]) -> None:
        while (before := perf_counter()) < end:
            assert await call(randrange(KEYS))
            latencies.append(perf_counter() - before)

    for seconds in map(float, sys.stdin):
        start, latencies = perf_counter(), list[float]()
        await asyncio.gather(*(caller(start + seconds, latencies) for _ in range(IN_FLIGHT)))
        report(start, latencies)


if NAME.startswith("async"):
    asyncio.run(play_async())
else:
    play_sync()
