"""Measures the extension beside its peers, or beside another build of itself."""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from . import report
from .bounds import BOUNDS
from .builds import Build
from .loads import CLIENT_LOADS, EXTRA_LOADS, SQL_LOADS
from .results import Result, against_build, against_peer

LOADS = SQL_LOADS | CLIENT_LOADS | EXTRA_LOADS
GROUPS = {"sql": list(SQL_LOADS), "clients": list(CLIENT_LOADS), "bounds": list(BOUNDS)}
SECONDS = 5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench.run", description=__doc__)
    add = parser.add_argument
    known = [*GROUPS, *LOADS, *BOUNDS]
    add("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}")
    add("--seconds", type=int, default=SECONDS, help="how long each side of a load runs")
    add("--build", help="a released version or a bundle's folder, in place of the staged build")
    add("--against", metavar="BUILD", help="another build, in place of the peers")
    add("--write", action="store_true", help="rewrite docs/performance.md and its chart")
    options = parser.parse_args()

    other_build = options.build or options.against
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"{unknown[0]} is none of {', '.join(known)}")
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    if options.write and (options.names or other_build):
        parser.error("--write records the default run, so it takes no names and no other build")
    chosen = options.names or (["sql", "clients"] if other_build else GROUPS)
    options.names = [name for each in chosen for name in GROUPS.get(each, [each])]
    if other_build and not BOUNDS.keys().isdisjoint(options.names):
        parser.error("the bounds run on the staged build alone")
    return options


def run_loads(options: argparse.Namespace, scratch: Path) -> list[Result]:
    build = Build.find(options.build, scratch / "ours")
    other = Build.find(options.against, scratch / "other") if options.against else None
    results = []
    for name in [name for name in options.names if name in LOADS]:
        if other:
            result = against_build(LOADS[name], build, other, options.against, options.seconds)
        else:
            result = against_peer(LOADS[name], build, options.seconds)
        summary = report.comparison(result) if other else report.ratio(result)
        print(f"{name:14} {summary}", file=sys.stderr)
        results.append(result)
    return results


def main() -> None:
    # Treated like Ctrl-C, a termination still stops the servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="rate_limit-") as scratch:
        Path(scratch).chmod(0o755)
        results = run_loads(options, Path(scratch))
    if results:
        print(report.loads_table(results), flush=True)
    bounds = [bound for name in options.names if name in BOUNDS for bound in BOUNDS[name]()]
    if bounds:
        print(report.bounds_list(bounds))
    if options.write:
        report.write(results, bounds, options.seconds)


if __name__ == "__main__":
    main()
