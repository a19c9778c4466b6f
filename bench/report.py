"""The results as Markdown, which also reads well in a terminal."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from harness import ROOT, Installation, run

from . import chart
from .bounds import Bound
from .results import Figures, Result
from .sides import REDIS_PROGRAMS

PAGE = ROOT / "docs/performance.md"


def number(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def ratio(result: Result) -> str:
    return f"{result.ratio:.2f} ± {result.margin:.2f}"


def comparison(result: Result) -> str:
    """Of two builds. Each ratio is above 1 where ours is the better."""
    ours, other = result.ours, result.peer
    return (
        f"calls/s {ratio(result)}   by p50 {other.p50_ms / ours.p50_ms:.2f}"
        f"   by Postgres's CPU {other.server_us / ours.server_us:.2f}"
        f" ({number(ours.server_us)} against {number(other.server_us)} µs a call)"
    )


def _cells(figures: Figures) -> list[str]:
    calls = float(f"{figures.per_second:.3g}")
    return [number(calls), number(figures.p50_ms), number(figures.p99_ms)]


def loads_table(results: Sequence[Result]) -> str:
    figures = ["Calls/s", "p50 ms", "p99 ms"]
    header = ["Load", "Clients", *figures, "Peer", *figures, "Ratio"]
    rows = [header]
    for result in results:
        load = result.load
        ours, peer = _cells(result.ours), _cells(result.peer)
        rows.append([load.title, str(load.clients), *ours, load.peer.label, *peer, ratio(result)])

    columns = []
    for name, *cells in zip(*rows, strict=True):
        width = max(map(len, [name, *cells]))
        is_text = name in ("Load", "Peer")
        rule = "-" * width if is_text else "-" * (width - 1) + ":"
        pad = str.ljust if is_text else str.rjust
        columns.append([pad(cell, width) for cell in [name, rule, *cells]])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))


def bounds_list(bounds: Sequence[Bound]) -> str:
    lines = []
    for bound in bounds:
        verdict = "at most" if bound.figure <= bound.most else "**over** its bound of"
        sentence = bound.sentence.format(number(bound.figure))
        lines.append(f"- {sentence} ({verdict} {bound.most:,}).")
    return "\n".join(lines)


def _conditions(seconds: int) -> str:
    def version(program: str) -> str:
        return str(re.findall(r"\d+(?:\.\d+)+", run([program, "--version"]))[0])

    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"Measured on {os.cpu_count()} cores ({models[0] if models else os.uname().machine}) with"
        f" {memory:.0f} GiB, PostgreSQL {version(Installation.staged().bin('postgres'))}, Redis"
        f" {version(f'{REDIS_PROGRAMS}/redis-server')} and Node {version('node')}."
        f" Each side ran for {seconds} s."
    )


def write(results: Sequence[Result], bounds: Sequence[Bound], seconds: int) -> None:
    """Replaces the chart, and what stands between the page's markers."""
    sections = {
        "loads": f"{loads_table(results)}\n\n{_conditions(seconds)}",
        "bounds": bounds_list(bounds),
    }
    page = PAGE.read_text()
    for name, text in sections.items():
        start, end = f"<!-- {name}: written by the benchmark -->", f"<!-- end of {name} -->"
        before, rest = page.split(start)
        page = f"{before}{start}\n\n{text}\n\n{end}{rest.split(end)[1]}"
    PAGE.write_text(page)
    PAGE.with_suffix(".svg").write_text(chart.svg(results))
