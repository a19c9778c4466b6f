"""Measures the extension beside Redis, and beside the same work with no limiter."""

import argparse
import signal
import sys
from collections.abc import Iterator

from harness import ROOT

from . import bounds, chart, customer, functions, overrides, report, turns
from .loads import IN_TURNS, LOADS, RECORDED
from .postgres import Pgbench
from .results import Results
from .sample import TARGET_CLIENTS, Case, Sample

FEWEST_ROUNDS = 3
RECORDED_BOUNDS = {
    **bounds.BOUNDS,
    "one-customer": customer.one_customer,
    "override-backends": overrides.backends,
}
BOUNDS = RECORDED_BOUNDS | {"functions": functions.functions}


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench.run", description=__doc__)
    add = parser.add_argument
    every, recorded = [*LOADS, *BOUNDS], [*RECORDED, *RECORDED_BOUNDS]
    names = f"any of {', '.join(every)}; by default those that are recorded"
    add("--loads", nargs="+", choices=every, default=recorded, metavar="LOAD", help=names)
    add("--clients", nargs="+", type=positive, default=[TARGET_CLIENTS], metavar="N")
    add("--rounds", type=positive, default=FEWEST_ROUNDS, metavar="N")
    add("--seconds", type=positive, default=2, metavar="N", help="the length of a measurement")
    add("--ours-only", action="store_true", help="leave out the references, as for profiling")
    add("--write", action="store_true", help="rewrite docs/performance.md and its chart")
    options = parser.parse_args()
    complete = set(options.loads) == set(recorded) and TARGET_CLIENTS in options.clients
    if options.write and (options.ours_only or not complete or options.rounds < FEWEST_ROUNDS):
        parser.error(
            f"--write needs the default loads and references, {TARGET_CLIENTS} among --clients,"
            f" and {FEWEST_ROUNDS} rounds or more"
        )
    return options


def _round(
    cases: list[Case], client_counts: list[int], seconds: int
) -> Iterator[tuple[Case, Sample]]:
    for case in cases:
        group = next((group for group in IN_TURNS if case in group), [])
        together = [other for other in cases if isinstance(other, Pgbench) and other in group]
        if not together:
            yield from ((case, sample) for sample in case.measure(client_counts, seconds))
        elif case is together[0]:
            yield from turns.measure(together, client_counts, seconds)


def measure(cases: list[Case], client_counts: list[int], rounds: int, seconds: int) -> Results:
    """Every round runs every case, alternately forwards and backwards, to even out drift."""
    results = Results()
    for number in range(1, rounds + 1):
        for case, sample in _round(cases if number % 2 else cases[::-1], client_counts, seconds):
            results.add(case, sample)
            progress = f"round {number}  {case.label:32} {sample.clients:3} clients"
            print(f"{progress} {sample.per_second:12,.0f}/s", file=sys.stderr)
    return results


def main() -> None:
    # Treated like Ctrl-C, a termination still stops the servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options = parse_arguments()
    loads = [load for name, load in LOADS.items() if name in options.loads]
    wanted = (case for load in loads for case in ([load.ours] if options.ours_only else load.cases))
    cases = list(dict.fromkeys(wanted))
    results = measure(cases, sorted(set(options.clients)), options.rounds, options.seconds)

    sections = [report.conditions(options.rounds, options.seconds)]
    if not options.ours_only:
        sections.append(report.ratios(loads, results))
    rows = [row for name, bound in BOUNDS.items() if name in options.loads for row in bound()]
    sections.append(report.table(["Bound", "Figure", "At most", "Met"], "lrrl", map(list, rows)))
    text = "\n\n".join(sections)
    print(text, report.figures(cases, results), sep="\n\n")
    if options.write:
        image = "![Throughput of each load beside its references](performance.svg)"
        report.write(ROOT / "docs/performance.md", f"{image}\n\n{text}")
        (ROOT / "docs/performance.svg").write_text(chart.svg(loads, results))


if __name__ == "__main__":
    main()
