"""The command that shows which words decided a label."""

from typing import Annotated

from typer import Option

from gptclf.cli import options
from gptclf.cli.predict import LiveNumber
from gptclf.progress import terminal

_BAR = 20  # characters for the largest weight


def explain(
    name: options.Name,
    text: Annotated[list[str], Option(help="Repeat it for each field, if the text has several.")],
    label: Annotated[str | None, Option(help="To explain. By default, the likeliest.")] = None,
    number: LiveNumber = None,
    device: options.WantedDevice = None,
    precision: options.Lowest = "int8",
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Show which words of a text speak for its label, and which against."""
    from gptclf.api import load

    predictor = load(name, number, store=store, device=device or "auto", precision=precision)
    found = predictor.explain(tuple(text) if text[1:] else text[0], label)
    novelty = "" if found.novelty is None else f", novelty {found.novelty}"
    lines = [
        f"{found.label} ({found.probability}{novelty})",
        "What each word adds to the log odds of that label:",
    ]
    largest = max(1, *(abs(word.weight) for word in found.words))
    for word, weight in found.words:
        if word.strip():
            bar = ("+" if weight > 0 else "-") * round(abs(weight) / largest * _BAR)
            lines.append(f"{weight:>+7.2f} {bar:<{_BAR}} {' '.join(word.split())}")
    if found.truncated:
        lines.append("The text is too long, and the classifier read only these words.")
    terminal.result(lines, {"name": name, "version": predictor.version} | found.as_json(), as_json)
