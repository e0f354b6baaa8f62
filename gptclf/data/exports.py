"""Fields within records: those in which labelling tools save, and any by its dotted path."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from gptclf.data.cells import is_blank
from gptclf.data.label_cells import Labels, SetAside, agreed, is_submitted, parsed
from gptclf.data.table import Cells

Getter = Callable[[Cells], Any]  # of a value, from a row's cells
Fields = dict[str, Getter]  # by the names that users can give for them
_REJECTED = SetAside("whose answer is not accept")


def getter(names: Sequence[str], path: str) -> Getter | None:
    """Follow a path such as `data.text` or `tags.0.name`, which starts with a column's name."""
    starts = [name for name in names if name and path.startswith(f"{name}.")]
    if not starts:
        return None
    at, steps = names.index(start := max(starts, key=len)), path[len(start) + 1 :].split(".")
    return lambda cells: _follow(cells[at], steps)


def find_export(names: list[str], rows: list[Cells]) -> tuple[Fields, Fields]:
    """Return where a tool keeps the texts, and where it keeps the labels."""
    own = {name: itemgetter(at) for at, name in enumerate(names)}

    def within(name: str) -> Fields:
        cells = (parsed(own[name](row)) for row in rows) if name in own else ()
        keys = {key: None for cell in cells if isinstance(cell, dict) for key in cell}
        return {f"{name}.{key}": partial(_field, own[name], str(key)) for key in keys}

    texts = within("data") or within("fields") or within("inputs")
    labels = within("responses")  # Argilla
    for name in names:
        if name.endswith(".responses"):  # Argilla, flattened
            labels[name] = partial(_responses, own[name], own.get(f"{name}.status"))
    if texts and (get := own.get("annotations")):  # Label Studio
        asked = (key for row in rows for one in _annotations(get(row)) for key in one)
        labels = {key: partial(_annotated, get, key) for key in asked}
    if "messages" in own and any(_said(own["messages"], "user", row) for row in rows):  # OpenAI
        texts = {"messages.user": partial(_said, own["messages"], "user")}
        labels = {"messages.assistant": partial(_said, own["messages"], "assistant")}
    if {"annotation", "annotation_agent", "status"} <= own.keys():  # Argilla 1
        labels = {"annotation": partial(_validated, own["annotation"], own["status"])}
    if "accept" in own and answer_column(names, rows) is not None:  # Prodigy's choices
        labels = {"accept": own["accept"]}
    return texts, labels


def answer_column(names: list[str], rows: list[Cells]) -> int | None:
    """Return where Prodigy says whether the annotator accepted a row's label."""
    if "answer" not in names or {"label", "accept", "cats"}.isdisjoint(names):
        return None
    at = names.index("answer")
    answers = {str(row[at]) for row in rows if not is_blank(row[at])}
    return at if answers and answers <= {"accept", "reject", "ignore"} else None


def if_accepted(get: Getter, at: int, cells: Cells) -> Any:
    """A rejection is kept only where the answer itself is the label."""
    label = get(cells)
    return _REJECTED if cells[at] == "ignore" or cells[at] == "reject" != label else label


def _follow(value: Any, steps: list[str]) -> Any:
    for at, step in enumerate(steps):
        match value := parsed(value):
            case dict():
                value = value.get(step)
            case list() if step.isdecimal():
                value = value[int(step)] if int(step) < len(value) else None
            case list():  # the rest of the path is followed in each item
                found = (_follow(item, steps[at:]) for item in value)
                return [x for one in found for x in _as_list(one)]
            case _:
                return None
    return value


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if is_blank(value) else [value]


def _dicts(cell: Any) -> list[dict[str, Any]]:
    return [item for item in _as_list(parsed(cell)) if isinstance(item, dict)]


def _field(get: Getter, key: str, cells: Cells) -> Any:
    value = _follow(get(cells), [key])
    return None if value == [] else value


def _responses(values: Getter, statuses: Getter | None, cells: Cells) -> Labels:
    votes = _as_list(parsed(values(cells)))
    states = dict(enumerate(_as_list(parsed(statuses(cells))))) if statuses else {}
    return agreed(vote for at, vote in enumerate(votes) if is_submitted(states.get(at)))


def _validated(get: Getter, status: Getter, cells: Cells) -> Any:
    return get(cells) if is_submitted(str(status(cells)).lower()) else None


def _annotations(cell: Any) -> Iterator[dict[str, Any]]:
    """Give each annotation that counts, as its answers by the name of the question."""
    done = [one for one in _dicts(cell) if not one.get("was_cancelled")]
    for annotation in [one for one in done if one.get("ground_truth")] or done:
        yield {
            str(result.get("from_name")): value.get("rating", value)
            for result in _dicts(annotation.get("result"))
            for value in _dicts(result.get("value"))
            if value.keys() & {"choices", "taxonomy", "rating"} and "start" not in value
        }


def _annotated(get: Getter, question: str, cells: Cells) -> Labels:
    return agreed(one.get(question) for one in _annotations(get(cells)))


def _said(get: Getter, role: str, cells: Cells) -> Any:
    """Return the user's last message, or the reply to it. Earlier turns are only examples."""
    turns = _dicts(get(cells))
    asked = max((at for at, turn in enumerate(turns) if turn.get("role") == "user"), default=0)
    said = [turn.get("content") for turn in turns[asked:] if turn.get("role") == role]
    if said and isinstance(said[-1], list):
        return "\n".join(str(part["text"]) for part in _dicts(said[-1]) if "text" in part)
    return said[-1] if said else None
