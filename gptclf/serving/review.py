"""The review log keeps novel and doubtful texts, in a sheet that a person labels for `run`."""

import codecs
import csv
import fcntl
import io
import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

from gptclf.data.cells import guarded, utf8
from gptclf.errors import InputError
from gptclf.records.data import FIELD_SEPARATOR, row_hash
from gptclf.serving.answer import Answer

NOVEL, SURE = 0.95, 0.7  # a text is kept from this novelty, and below this confidence
MAX_FILE_BYTES = 5 * 2**20  # then the file becomes NAME+old.csv, in place of the one before
MAX_CHARACTERS = 10_000  # of each field
MAX_WAITING = 1024  # texts that are not yet written
MAX_REMEMBERED = 50_000  # texts that are not written again

logger = logging.getLogger("ray.serve")


class ReviewLog:
    """Requests only `offer`. A thread of its own calls `flush`, so a slow disk delays no answer."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._waiting: deque[tuple[list[str], Answer]] = deque(maxlen=MAX_WAITING)
        self._written: dict[tuple[str, str], None] = {}  # by classifier and hash, the oldest first
        self._failure = ""
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._locked():
                pass
        except OSError as error:
            raise InputError(f"cannot keep a review log in {folder}: {error.strerror}") from None

    def offer(self, text: str, answer: Answer) -> None:
        if answer.probs and _is_worth_a_look(answer):
            fields = [field[:MAX_CHARACTERS] for field in text.split(FIELD_SEPARATOR)]
            self._waiting.append((fields, answer))

    def flush(self) -> None:
        """Write what waits. If that fails, those texts are lost, and requests go on."""
        waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
        rows = [_row(fields, answer) for fields, answer in waiting if self._is_new(fields, answer)]
        if not rows:
            return
        try:
            with self._locked():
                for (name, header), own in groupby(rows, lambda row: row[:2]):
                    self._append(name, header, [line for _, _, line in own])
        except OSError as error:
            if self._failure != str(error):
                logger.warning("Cannot write the review log: %s", error)
            self._failure = str(error)

    def _is_new(self, fields: Sequence[str], answer: Answer) -> bool:
        if (key := (answer.served.name, row_hash("\n".join(fields)))) in self._written:
            return False
        self._written[key] = None
        if len(self._written) > MAX_REMEMBERED:
            del self._written[next(iter(self._written))]
        return True

    def _append(self, name: str, header: bytes, lines: Iterable[bytes]) -> None:
        """A file that is full, or that has other columns, makes way for a new one."""
        path = self.folder / f"{name}.csv"
        for line in lines:
            with _appending(path) as file:
                size = file.tell()
                file.seek(0)
                fits = file.read(len(header)) == header and size + len(line) <= MAX_FILE_BYTES
            if size and not fits:
                path.replace(self.folder / f"{name}+old.csv")  # which no classifier is named
            with _appending(path) as file:
                file.write(line if fits else header + line)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Replicas that share the folder take turns."""
        with _appending(self.folder / ".lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _appending(path: Path) -> BinaryIO:
    """Open a file at its end. If it is new, only this user may read it."""
    return open(path, "a+b", opener=partial(os.open, mode=0o600))


def _is_worth_a_look(answer: Answer) -> bool:
    if answer.served.classifier.task.exclusive:
        doubtful = answer.abstained or max(answer.probs) < SURE
    else:
        doubtful = any(1 - SURE < probability < SURE for probability in answer.probs)
    return doubtful or (answer.novelty or 0) >= NOVEL


def _row(fields: Sequence[str], answer: Answer) -> tuple[str, bytes, bytes]:
    """Return the classifier's name, the header of its file, and the text's line."""
    served = answer.served
    columns = served.columns or ("text",)
    if len(fields) != len(columns):  # a plain string stands for the whole text
        fields = ["\n".join(fields), *[""] * (len(columns) - 1)]
    labels = served.label_columns or ("label",)
    names, cells = [*columns, *labels], [*fields, *[""] * len(labels)]
    details = {
        "suggestion": "|".join(answer.chosen) or answer.likeliest or "",
        "confidence": f"{max(answer.probs):.4f}",
        "novelty": "" if answer.novelty is None else f"{answer.novelty:.4f}",
        "version": str(served.version),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    taken = {name.casefold() for name in names}
    names += [f"logged_{key}" if key in taken else key for key in details]
    # Without a BOM, Excel takes UTF-8 for the local code page.
    return served.name, codecs.BOM_UTF8 + _line(names), _line([*cells, *details.values()])


def _line(cells: Iterable[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(map(guarded, cells))
    return utf8(line.getvalue())
