"""Assertions about errors, time and concurrency."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import psycopg
import pytest

T = TypeVar("T")


@contextmanager
def raises(sqlstate: str, *message_parts: str) -> Iterator[pytest.ExceptionInfo[psycopg.Error]]:
    """Expects an error with this code, and each part in its message, detail or hint.

    After the block, the error is the `value` of what was yielded.
    """
    with pytest.raises(psycopg.Error) as caught:
        yield caught
    error = caught.value
    assert error.sqlstate == sqlstate, f"expected {sqlstate}, got {error.sqlstate}: {error}"
    fields = (error.diag.message_primary, error.diag.message_detail, error.diag.message_hint)
    message = "\n".join(field for field in fields if field)
    for part in message_parts:
        assert part in message, f"{part!r} is not in {message!r}"


def eventually(predicate: Callable[[], T], timeout: float = 30) -> T:
    """Polls until the predicate returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(0.02)
    return result


def in_parallel(n: int, fn: Callable[[int], T]) -> list[T]:
    """Calls fn(0) to fn(n - 1) on threads that start together, and returns the results in order."""
    barrier = threading.Barrier(n)

    def call(index: int) -> T:
        barrier.wait()
        return fn(index)

    with ThreadPoolExecutor(n) as pool:
        return list(pool.map(call, range(n)))
