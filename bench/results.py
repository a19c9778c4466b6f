"""Runs the two sides of a load, and sums up what they measured."""

from dataclasses import dataclass, replace
from statistics import quantiles

from .builds import Build
from .sides import Load
from .turns import Player, cores_awake, margin, take_turns


@dataclass(frozen=True)
class Figures:
    per_second: float
    p50_ms: float
    p99_ms: float
    #: Postgres's processor time for a call. Other work on the machine disturbs it far less.
    server_us: float

    @classmethod
    def of(cls, player: Player, load: Load) -> "Figures":
        percentiles = quantiles(player.latencies, n=100, method="inclusive")
        return cls(
            per_second=player.per_second * load.calls,
            p50_ms=1000 * percentiles[49],
            p99_ms=1000 * percentiles[98],
            server_us=1e6 * player.server_seconds / (len(player.latencies) * load.calls),
        )


@dataclass(frozen=True)
class Result:
    load: Load
    ours: Figures
    peer: Figures
    margin: float

    @property
    def ratio(self) -> float:
        return self.ours.per_second / self.peer.per_second


def _measure(load: Load, build: Build, peer_build: Build, seconds: float) -> Result:
    with load.start(load.ours, build) as ours, load.start(load.peer, peer_build) as peer:
        take_turns(ours, peer, seconds)
    return Result(load, Figures.of(ours, load), Figures.of(peer, load), margin(ours, peer))


def against_peer(load: Load, build: Build, seconds: float) -> Result:
    """On a busy host, a virtual core that has slept is slow to wake.

    Redis and its client have a core each and wait for one another, so that can cut their speed to a
    quarter, and give us a false win. Keeping the cores awake has a price too, so Redis gets both.
    """
    tries = [_measure(load, build, build, seconds)]
    if load.peer.uses_redis:
        with cores_awake():
            tries.append(_measure(load, build, build, seconds))
    return max(tries, key=lambda result: result.peer.per_second)


def against_build(load: Load, build: Build, other: Build, name: str, seconds: float) -> Result:
    return _measure(replace(load, peer=replace(load.ours, label=name)), build, other, seconds)
