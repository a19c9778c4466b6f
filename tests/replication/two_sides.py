"""One customer whose plain monthly quota both a publisher and its subscriber charge."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness.quotas import Customer, day
from harness.replication import Link


def subscribed(link: Link, counts: str = "commits", limit: int = 100) -> tuple[Customer, Customer]:
    """On the publisher, and on the subscriber."""
    old = Customer(link.publisher, limit).define(counts, keep=None)
    link.subscribe()
    return old, old.on(link.subscriber)


def on_day(link: Link, number: float) -> None:
    link.publisher.at(day(number))
    link.subscriber.at(day(number))


def cut_over(link: Link) -> None:
    link.send()
    link.cut_over()


@contextmanager
def lagging(link: Link) -> Iterator[None]:
    link.pause()
    yield
    link.alter("ENABLE")
    link.send()
