"""The results as an SVG bar chart: a group of bars for each load, scaled to its fastest."""

from collections.abc import Sequence
from html import escape

from .loads import Load
from .results import Results
from .sample import TARGET_CLIENTS

WIDTH, MARGIN, BARS_LEFT, BARS_WIDTH, LINE = 760, 20, 240, 420, 20
STYLE = """
text { font: 12px system-ui, sans-serif; fill: #1f2328 } .title { font-weight: 600 }
.paper { fill: #fff } .ours { fill: #2563eb } .reference { fill: #b6bec9 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .paper { fill: #0d1117 } .ours { fill: #58a6ff }
  .reference { fill: #4b5563 }
}
"""


def svg(loads: Sequence[Load], results: Results) -> str:
    caption = (
        f"Calls or rows a second, at {TARGET_CLIENTS} clients where the load sets no number."
        " Longer is better; each load has its own scale."
    )
    y = MARGIN + 8
    shapes = [_text(MARGIN, y, caption)]
    for load in loads:
        y += LINE + 12
        shapes.append(_text(MARGIN, y, load.title, 'class="title"'))
        speeds = [results.headline(case).per_second for case in load.cases]
        for case, speed in zip(load.cases, speeds, strict=True):
            y += LINE
            length = round(BARS_WIDTH * speed / max(speeds))
            kind = "ours" if case is load.ours else "reference"
            shapes += [
                _text(BARS_LEFT - 8, y, case.label, 'text-anchor="end"'),
                f'<rect class="{kind}" x="{BARS_LEFT}" y="{y - 11}" width="{length}" height="14"/>',
                _text(BARS_LEFT + length + 6, y, f"{speed:,.0f}"),
            ]
    height = y + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
            f' viewBox="0 0 {WIDTH} {height}">',
            f"<style>{STYLE}</style>",
            '<rect class="paper" width="100%" height="100%"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _text(x: int, y: int, content: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(content)}</text>'
