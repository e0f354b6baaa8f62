"""Gives classes new names. A `rename` maps old names to new ones, and may merge classes."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from gptclf.data.profile import match_spellings, respell
from gptclf.errors import InputError
from gptclf.records.data import Row


def new_names(labels: Iterable[str], rename: Mapping[str, str]) -> dict[str, str]:
    """Map every label to its new name, or else to itself."""
    return {label: rename.get(old, label) for label, old in match_spellings(labels, rename).items()}


def renamed_classes(labels: Sequence[str], rename: Mapping[str, str]) -> list[str]:
    """A class keeps its place. One that is merged into another takes that one's spelling."""
    names = new_names(labels, rename)
    spelled = match_spellings(names.values(), [old for old, new in names.items() if old == new])
    return list(dict.fromkeys(spelled[new] for new in names.values()))


def renamed_rows(rows: list[Row], rename: Mapping[str, str]) -> list[Row]:
    return respell(rows, new_names({label for row in rows for label in row.labels}, rename))


def one_after_another(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, str]:
    """After a=b and then b=c, a file that still says `a` means c."""
    last = new_names(first.values(), second)
    both = {old: last[new] for old, new in first.items()} | dict(second)
    return {old: new for old, new in both.items() if old != new}


def require_unambiguous(rename: Mapping[str, str], way_out: str) -> None:
    """A name that is both given up and given could mean either class in a file."""
    for new, newer in new_names(rename.values(), rename).items():
        if new != newer:
            raise InputError(
                f"--rename has {new!r} as both an old name and a new one, so a file could mean "
                f"either class by it{way_out}"
            )


def require_known(rename: Mapping[str, str], found: Collection[str], live: Collection[str]) -> None:
    """Refuse a mistyped old name. A rename that is done already may stay in a job file."""
    classes = {*found, *live}
    for old, new in rename.items():
        if not (_is_among(old, classes) or _is_among(new, live or found)):
            raise InputError(
                f"--rename names {old!r}, which is not a class of the rows or of the live version"
            )


def _is_among(label: str, labels: Collection[str]) -> bool:
    return match_spellings([label], labels)[label] in labels
