"""How results look in a notebook. Labels and reasons are users' text, and stay text."""

from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gptclf.records.training import Scores


def as_html(title: str, notes: Iterable[str] = (), scores: Scores | None = None) -> str:
    parts = [f"<p><b>{escape(title)}</b></p>", *(f"<p>{escape(note)}</p>" for note in notes)]
    if scores:
        low, high = scores.accuracy_interval
        parts.append(
            f"<p>Accuracy {scores.accuracy:.2%} ({low:.1%} to {high:.1%}) and macro-F1 "
            f"{scores.macro_f1:.3f} on {scores.rows:,} rows</p><table>"
        )
        parts.append(_row("th", "Class", "Rows", "Precision", "Recall", "F1"))
        for label, own in sorted(scores.classes.items(), key=lambda item: item[1].f1):
            shares = (f"{share:.3f}" for share in (own.precision, own.recall, own.f1))
            parts.append(_row("td", label, f"{own.rows:,}", *shares))
        parts.append("</table>")
    return without_maths("".join(parts))


def without_maths(html: str) -> str:
    """Jupyter would otherwise typeset whatever lies between two dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def _row(tag: str, *cells: str) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
