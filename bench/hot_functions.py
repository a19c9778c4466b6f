"""Rewrites src/hot_functions.ld from profiles of the staged build. Needs perf.

Usage: scripts/python -m bench.hot_functions
"""

import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from harness import ROOT, Installation, run

from . import inserts, overrides, rule_sets
from .postgres import Pgbench, new_database

#: Each with its number of clients. The functions of the first end up closest together.
LOADS = [
    (inserts.one_tenant, 32),
    (rule_sets.allow, 4),
    (rule_sets.api, 4),
    (inserts.many_tenants, 32),
    (rule_sets.routes, 4),
    (overrides.many, 4),
]
SECONDS = 8
FEWEST_SAMPLES = 3
#: A function goes with the first load that has at least this share of its most samples in any.
SHARE = 1 / 32

HEAD = """/* Written by bench/hot_functions.py. A name that no function has any more does no harm.

   A process that has just been switched to looks up each page of code afresh. Left to the linker,
   the functions that a call runs would lie on a hundred pages. */
SECTIONS { .text.hot : {
"""
TAIL = "} } INSERT BEFORE .text;\n"


def pattern(symbol: str) -> str:
    """Leaves out the hash, which differs from one build to the next."""
    return re.sub(r"17h[0-9a-f]{16}E.*", "17h*", symbol)


def sampled(case: Pgbench, clients: int) -> Counter[str]:
    with new_database(case.set_up, case.check) as (db, _), tempfile.TemporaryDirectory() as folder:
        data = str(Path(folder, "perf.data"))
        case.run(db, clients, 2)
        record = ["perf", "record", "--quiet", "--all-cpus", "--event=cpu-clock", "--freq=15000"]
        with subprocess.Popen([*record, "--output", data, "sleep", str(SECONDS)]):
            case.run(db, clients, SECONDS)
        samples = ["perf", "script", "--input", data, "--no-demangle", "--fields=ip,sym,dso"]
        symbols = re.findall(r"(\S+) \(.*/rate_limit\.so\)", run(samples))
    return Counter(map(pattern, symbols))


def main() -> None:
    library = Installation.staged().directory("pkglibdir") / "rate_limit.so"
    sizes: Counter[str] = Counter()
    for size, symbol in re.findall(r" (\w+) [tT] (\S+)", run(["nm", "--print-size", str(library)])):
        sizes[pattern(symbol)] += int(size, 16)
    profiles = [sampled(*load) for load in LOADS]
    most = Counter({name: max(profile[name] for profile in profiles) for name in sizes})

    def place(name: str) -> tuple[int, float]:
        """Within a load, those come first that are busiest for their size."""
        load = next(n for n, it in enumerate(profiles) if it[name] >= SHARE * most[name])
        return load, sizes[name] / profiles[load][name]

    names = sorted((name for name in sizes if most[name] >= FEWEST_SAMPLES), key=place)
    lines = "".join(f"*(.text.{name})\n" for name in names)
    (ROOT / "src/hot_functions.ld").write_text(HEAD + lines + TAIL)


if __name__ == "__main__":
    main()
