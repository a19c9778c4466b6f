"""What is measured, and what a measurement gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Protocol

#: The number of clients that the targets are set for.
TARGET_CLIENTS = 4


@dataclass(frozen=True)
class Footprint:
    """Bytes per key."""

    keys: int
    memory: float
    disk: float


@dataclass(frozen=True)
class Sample:
    clients: int
    per_second: float
    p50_ms: float | None = None
    p99_ms: float | None = None
    footprint: Footprint | None = None


class Case(Protocol):
    """One way of doing one load: ours, or a reference."""

    @property
    def label(self) -> str: ...

    def measure(self, client_counts: Sequence[int], seconds: int) -> Iterator[Sample]:
        """One round, on a server of its own. A case may fix its own number of clients."""


class WrongWorkloadError(RuntimeError):
    """The run did not do what its load says, so its figures mean nothing."""


def medians(rounds: Sequence[Sample]) -> Sample:
    """The median of each figure, over samples with one number of clients."""

    def of(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return median(known) if known else None

    return Sample(
        clients=rounds[0].clients,
        per_second=median(sample.per_second for sample in rounds),
        p50_ms=of([sample.p50_ms for sample in rounds]),
        p99_ms=of([sample.p99_ms for sample in rounds]),
        footprint=rounds[-1].footprint,
    )
