"""The samples of a run, and their medians."""

from collections import defaultdict
from statistics import median

from .sample import TARGET_CLIENTS, Case, Sample, medians


class Results:
    def __init__(self) -> None:
        self._samples: dict[str, dict[int, list[Sample]]] = defaultdict(lambda: defaultdict(list))

    def add(self, case: Case, sample: Sample) -> None:
        self._samples[case.label][sample.clients].append(sample)

    def medians(self, case: Case) -> list[Sample]:
        """One for each number of clients."""
        return [medians(rounds) for rounds in self._samples[case.label].values()]

    def headline(self, case: Case) -> Sample:
        """At the targets' number of clients, if the case ran with it."""
        return min(self.medians(case), key=lambda sample: sample.clients != TARGET_CLIENTS)

    def speeds(self, case: Case) -> dict[int, list[float]]:
        """For each number of clients, the throughput in each round."""
        by_clients = self._samples[case.label].items()
        return {clients: [each.per_second for each in rounds] for clients, rounds in by_clients}

    def spread(self, case: Case, clients: int) -> float:
        """From the slowest round to the fastest, as a share of the median."""
        speeds = self.speeds(case)[clients]
        return (max(speeds) - min(speeds)) / median(speeds)
