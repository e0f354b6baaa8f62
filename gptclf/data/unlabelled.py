"""Texts with no label, and classes that have a name but perhaps no labelled row."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

from gptclf.data.labels import UNLABELLED, LabelReader
from gptclf.data.profile import match_spellings
from gptclf.data.reader import Labelled
from gptclf.data.texts import Texts, open_texts
from gptclf.data.writers import writing
from gptclf.errors import InputError, listed
from gptclf.records import hash_bytes, hash_json
from gptclf.records.config import STANDARD_INPUT, Reading, RunConfig
from gptclf.records.data import Row, row_hash

MIN_TEXTS, MIN_TEXTS_PER_CLASS = 20, 2
MAX_TEXTS = 4000  # every text is compared with every other


def read_unlabelled(location: str | Path, reading: Reading, likely: Sequence[str]) -> Labelled:
    """A column of labels is ignored. `likely` names the text columns to prefer."""
    with open_texts(location, reading, likely) as texts:
        found = [text for text, _ in texts if text]
    return as_unlabelled(found, texts.summary, texts.text_columns)


def as_unlabelled(texts: list[str], summary: str, columns: Sequence[str | int]) -> Labelled:
    return Labelled([], hash_json(texts), summary, text_columns=list(columns), unlabelled=texts)


def worth_guessing(
    texts: Iterable[str], labelled: Iterable[Row], classes: int, seed: int
) -> list[str]:
    """Return a sample of the texts that have no label on any split, in no order of the file's."""
    taken = {row_hash(row.text) for row in labelled}
    new = {key: text for text in texts if (key := row_hash(text)) not in taken}
    if len(new) < (needed := max(MIN_TEXTS, MIN_TEXTS_PER_CLASS * classes)):
        raise InputError(
            f"--unlabelled needs at least {needed:,} distinct texts that no other file labels, "
            f"and has {len(new):,}"
        )
    order = sorted(new, key=lambda key: hash_bytes(f"{seed}:{key}".encode()))
    return [new[key] for key in order[:MAX_TEXTS]]


def descriptions_of(
    given: Mapping[str, str], labels: Sequence[str], taught: Collection[str], *, inherited: bool
) -> dict[str, str]:
    """Spell the labels as the run does. A class that is not `taught` by rows needs words."""
    spelled = match_spellings(given, labels)
    if not inherited and (unknown := [key for key in given if spelled[key] not in labels]):
        raise InputError(f"--description names {unknown[0]!r}, which is not a class")
    found = {spelled[key]: words for key, words in given.items() if spelled[key] in labels}
    untaught = [label for label in labels if label not in taught]
    if mute := [x for x in untaught if not any(map(str.isalpha, found.get(x, x)))]:
        raise InputError(
            f"a class with no labelled row needs words, and {listed(list(map(repr, mute)))} has "
            "none: give --description LABEL=WORDS"
        )
    return found


@contextmanager
def open_sheet(
    output: Path, config: RunConfig, likely: Reading
) -> Iterator[Callable[[Iterable[str]], int]]:
    """Give a function that writes the rows of some unlabelled texts, with a column for labels."""
    place = str(config.unlabelled or config.data or STANDARD_INPUT)
    if place == STANDARD_INPUT or Path(place).is_fifo():
        raise InputError("--to-label copies rows from a file: give --unlabelled FILE")
    if output.exists():
        raise InputError(f"{output} exists, and may hold labels. Give --to-label a new file")
    is_data = not config.unlabelled
    with open_texts(place, config, likely.text_column or (), labelled=is_data) as texts:
        if is_data and not _may_lack_labels(texts, config, likely):
            raise InputError(f"every row of {place} has a label already: give --unlabelled FILE")
        column = next(iter(config.label_columns or likely.label_columns), "label")
        has_column = column.casefold() in {name.strip().casefold() for name in texts.names}
        added: dict[str, type] = {} if has_column else {column: str}
        with writing(output, texts, added) as write:

            def write_rows(chosen: Iterable[str]) -> int:
                wanted = dict.fromkeys(map(row_hash, chosen))
                rows = {key: cells for text, cells in texts if (key := row_hash(text)) in wanted}
                for key in filter(rows.__contains__, wanted):  # the best first
                    write([*rows[key], *[None] * len(added)])
                return len(rows)

            yield write_rows


def _may_lack_labels(texts: Texts, reading: Reading, likely: Reading) -> bool:
    """Read only as far as the first text with no label."""
    single = reading.model_copy(update={"multi_label": False})
    reader = LabelReader(single, None, str, texts.table.features)
    try:
        _, columns = texts.columns.choose(reading, likely)
        batches = batched((cells for text, cells in texts if text), 1000, strict=False)
        return any(UNLABELLED.intersection(reader.read(columns, rows)[0]) for rows in batches)
    except InputError:  # the run, which sees all rows at once, decides whether that is a fault
        return True
