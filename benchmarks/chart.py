"""Draws the results of `benchmarks/inference --json` as bars.

python benchmarks/chart.py RESULTS.json [docs/speed.svg]
"""

import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path

from inference.results import Figures, Results

WIDTH, MARGIN, TOP, ROW = 800, 20, 88, 28
NAMES, PANEL, LONGEST = 200, 290, 235
# On a card of its own: an image is told the system's colour scheme, which need not be the page's.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.card { fill: #fff; stroke: #d1d9e0 } .bold { font-weight: 600 } .note { fill: #59636e }
.ours { fill: #0969da } .peer { fill: #8c959f } .lossy { opacity: 0.4 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .card { fill: #0d1117; stroke: #3d444d } .note { fill: #9198a1 }
  .ours { fill: #4493f8 }
}
"""
SPELLED = {"onnx": "ONNX Runtime", "openvino": "OpenVINO"}


def draw(results: Results) -> str:
    engines = sorted(results.engines, key=lambda engine: -engine.bulk)
    title = f"Texts classified a second by {results.base}, on {results.threads} CPU threads"
    note = f"{results.texts:,} texts of {results.data}, {results.mean_tokens:.0f} tokens on average"
    if not all(map(results.keeps_accuracy, engines)):
        note += ". * Loses accuracy in int8"
    height = TOP + ROW * len(engines) + 40
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" role="img">',
        f"<title>{escape(title)}</title><style>{STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="6"/>',
        _text(MARGIN, 32, title, "bold"),
        *_names(results, engines),
        *_panel(results, engines, NAMES, "In bulk", [e.bulk for e in engines]),
        *_panel(results, engines, NAMES + PANEL, "One at a time", [e.single for e in engines]),
        _text(MARGIN, height - 18, note, "note"),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _names(results: Results, engines: list[Figures]) -> Iterator[str]:
    for row, engine in enumerate(engines):
        name = " ".join(SPELLED.get(word, word) for word in engine.name.split("-"))
        name += "" if results.keeps_accuracy(engine) else " *"
        yield _text(MARGIN, TOP + ROW * row + 9, name, "bold" if engine.ours else "")


def _panel(
    results: Results, engines: list[Figures], left: int, title: str, rates: list[float]
) -> Iterator[str]:
    yield _text(left, TOP - 20, title, "note")
    for row, (engine, rate) in enumerate(zip(engines, rates, strict=True)):
        top, width = TOP + ROW * row - 5, LONGEST * rate / max(rates)
        kind = "ours" if engine.ours else "peer"
        kind += "" if results.keeps_accuracy(engine) else " lossy"
        yield f'<rect class="{kind}" x="{left}" y="{top}" width="{width:.1f}" height="18" rx="2"/>'
        shown = f"{rate:,.0f}" if rate >= 10 else f"{rate:.1f}"
        yield _text(left + width + 6, top + 14, shown, "bold" if engine.ours else "")


def _text(x: float, y: float, words: str, kind: str) -> str:
    return f'<text class="{kind}" x="{x:.0f}" y="{y:.0f}">{escape(words)}</text>'


def main(source: str, target: str | Path = Path(__file__).parents[1] / "docs/speed.svg") -> None:
    Path(target).write_text(draw(Results.model_validate_json(Path(source).read_bytes())))


if __name__ == "__main__":
    main(*sys.argv[1:])
