"""The ratios as an SVG bar chart, on a scale where twice as fast is as long as half as fast."""

import math
from collections.abc import Sequence
from html import escape

from .results import Result

WIDTH, MARGIN, ROW, TOP = 800, 16, 34, 64
PLOT_LEFT, PLOT_RIGHT = 330, 760
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 } .title { font-weight: 600 }
.note { font-size: 11px; fill: #59636e } .paper { fill: #fff } .grid { stroke: #d1d9e0 }
.faster { fill: #2563eb } .slower { fill: #d97706 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .note { fill: #9198a1 } .paper { fill: #0d1117 } .grid { stroke: #3d444d }
  .faster { fill: #58a6ff }
}
"""


def svg(results: Sequence[Result]) -> str:
    doublings = [math.log2(result.ratio) for result in results]
    least, most = math.floor(min(*doublings, -1)), math.ceil(max(*doublings, 1))
    height = TOP + ROW * len(results) + MARGIN

    def x(doubling: float) -> int:
        return round(PLOT_LEFT + (PLOT_RIGHT - PLOT_LEFT) * (doubling - least) / (most - least))

    shapes = [
        _text(MARGIN, 26, "Our calls a second, as a multiple of the peer's (log scale)", "title")
    ]
    for tick in range(least, most + 1):
        shapes.append(_text(x(tick), TOP - 10, f"{2**tick:g}", "note", "middle"))
        shapes.append(f'<path class="grid" d="M{x(tick)} {TOP - 4}V{height - MARGIN}"/>')
    for number, (result, doubling) in enumerate(zip(results, doublings, strict=True)):
        y, load = TOP + ROW * number, result.load
        left, right = sorted([x(0), x(doubling)])
        kind = "faster" if doubling >= 0 else "slower"
        clients = "1 client" if load.clients == 1 else f"{load.clients} clients"
        shapes += [
            _text(MARGIN, y + 13, load.title),
            _text(MARGIN, y + 27, f"{clients}. Peer: {load.peer.label}", "note"),
            f'<rect class="{kind}" x="{left}" y="{y + 7}" width="{right - left}" height="18"/>',
            _text(right + 6, y + 21, f"{result.ratio:.2f}"),
        ]
    size = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    head = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', f"<style>{STYLE}</style>"]
    return "\n".join(
        [*head, '<rect class="paper" width="100%" height="100%"/>', *shapes, "</svg>\n"]
    )


def _text(x: int, y: int, content: str, kind: str = "", anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" class="{kind}" text-anchor="{anchor}">{escape(content)}</text>'
