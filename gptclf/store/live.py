"""Which version is live, and which is on trial. A move is one new entry in a log: it is atomic."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from uuid import uuid4

from gptclf.errors import DamagedError, GptclfError, InputError, NotComparedError, RefusedError
from gptclf.records.config import check_name, is_uri
from gptclf.records.gate import GateReport
from gptclf.records.version import Approval, Candidate, Manifest, Pointer, split_version
from gptclf.store.files import MissingError
from gptclf.store.folder import SECONDS_UNTIL_ABANDONED
from gptclf.store.store import Store, Version, is_name

SIGNAL = "moved"  # on S3, it gets new content before and after each move
LISTINGS_AFTER_SIGNAL = 10  # the entry follows the signal, and its writer may then die
SECONDS_BETWEEN_LISTINGS = 30.0  # for writers that give no signal


@dataclass(frozen=True)
class Log:
    """A classifier's log, oldest entry first.

    An entry that cannot be read may have undone any before it, so only the later ones count.
    """

    entries: list[Pointer]  # all that can be read
    recent: list[Pointer]  # those after the last one that cannot
    whole: bool

    def standing(self) -> list[int]:
        """List the versions whose promotion no rollback has undone. The last is live."""
        stack: list[int] = []
        for entry in self.recent:
            if entry.action == "rollback" and entry.version in stack:
                while stack[-1] != entry.version:
                    stack.pop()
            elif entry.action == "rollback" and not self.whole:
                stack = [entry.version]
            elif stack[-1:] != [entry.version]:
                stack.append(entry.version)
        return stack

    def withdrawn(self) -> set[int]:
        """Return the versions that a rollback has left or undone, and that were not live since."""
        left: set[int] = set()
        for before, entry in pairwise(self.entries):
            if entry.action == "rollback":
                left.add(before.version)
            left.discard(entry.version)
        return left | {entry.version for entry in self.recent}.difference(self.standing())

    def waivers(self) -> dict[int, str | None]:
        """Return why question 3 was waived, as each version last went live or on trial."""
        approvals = (one for entry in self.entries for one in (entry, entry.candidate) if one)
        return {one.version: one.accepted for one in approvals}

    def fallbacks(self) -> list[Pointer]:
        """List what may be served if the live version cannot be loaded, best first."""
        latest, withdrawn = {entry.version: entry for entry in self.recent}, self.withdrawn()
        return [latest[n] for n in reversed(self.standing()[:-1]) if n not in withdrawn]


def read_log(store: Store, name: str) -> Log:
    found, numbers = {}, _numbers(store, name)
    for number in numbers:
        with store.folder.skipping():
            found[number] = _entry(store, name, number)
    lost = max(numbers, default=0)
    while lost in found:
        lost -= 1
    recent = [entry for number, entry in found.items() if number > lost]
    return Log(list(found.values()), recent, whole=not lost)


def history(store: Store, name: str) -> list[Pointer]:
    """Return the entries that can be read, oldest first."""
    return read_log(store, name).entries


def live(store: Store, name: str) -> Pointer | None:
    """Raise DamagedError if the last entry is lost. The one before it may have been rolled back."""
    numbers = _numbers(store, name)
    try:
        return _entry(store, name, numbers[-1]) if numbers else None
    except DamagedError as error:
        raise DamagedError(
            f"{error}. Say which version is live with `gptclf rollback {name} --to VERSION`"
        ) from None


class Watcher:
    """Tells a server whose logs to read. While nothing moves, that takes S3 one request."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._signal: bytes | None = None
        self._listings_due = 0
        self._listed_at = 0.0
        self._entries: set[tuple[str, str]] = set()

    def moved(self) -> set[str]:
        """Return the classifiers whose live version may have changed since the last call."""
        if not is_uri(self.store):
            return set(self.store.names())
        signal = b""
        with suppress(MissingError):
            signal = self.store.folder.read(SIGNAL)
        if signal != self._signal:
            self._signal, self._listings_due = signal, LISTINGS_AFTER_SIGNAL
        if not self._listings_due and time.monotonic() - self._listed_at < SECONDS_BETWEEN_LISTINGS:
            return set()
        files = self.store.folder.walk("classifiers")
        entries = {(key, files[key].stamp) for key in files if key.split("/")[2:3] == ["live"]}
        changed, self._entries = entries ^ self._entries, entries
        self._listings_due, self._listed_at = max(self._listings_due - 1, 0), time.monotonic()
        return set(filter(is_name, (key.split("/")[1] for key, _ in changed)))


def approved(version: Version, pointer: Approval) -> tuple[Manifest, GateReport]:
    """Return the manifest and the pointer's report, if the report passed exactly these bytes."""
    report = version.report(pointer.report, pointer.report_hash)
    if not (report.passed or (pointer.accepted and report.waivable)):
        waiver = ". --accept waives question 3 alone" if pointer.accepted else ""
        raise RefusedError(f"the gate refused {version}: {'; '.join(report.reasons)}{waiver}")
    if report.artifact != version.artifact_hash():
        raise RefusedError(f"{version} is not the artifact that its gate report passed")
    return version.manifest(report.artifact), report


def approval_of(store: Store, version: Version) -> Approval:
    """Return what lets a request name this version: its latest report, or a waiver on record."""
    approval = _pointer_to(version, read_log(store, version.name).waivers().get(version.number))
    approved(version, approval)
    return approval


def to_promote(store: Store, name: str, number: int | None = None) -> Version:
    """Return the version that is named, or else the newest, unless another one is on trial."""
    name, number = split_version(name, number)
    version = store.version(name, number)
    if number is None and (trial := _on_trial(store, name)) and trial.version != version.number:
        raise InputError(
            f"version {trial.version} of {name} is on trial, and version {version.number} is "
            f"newer. Name the one to promote, as in {name}@{trial.version}"
        )
    return version


def promote(
    store: Store,
    version: Version,
    accept: str | None = None,
    *,
    automatic: bool = False,
    shadow: bool = False,
    canary: float | None = None,
) -> bool:
    """Make a version live, if its latest report passed it beside the version that is live now.

    As a `shadow`, or as a `canary` for that percentage of texts, it only goes on trial. `accept`
    waives question 3. Return False if a rollback or a trial holds an `automatic` promotion.
    """
    name, on_trial = version.name, shadow or canary is not None
    if accept is not None and not accept.strip():
        raise InputError("--accept needs a reason, which goes on the record")
    if shadow and canary is not None:
        raise InputError("a version is either a shadow or a canary: give only one of them")
    if canary is not None and not 0 < canary <= 100:
        raise InputError("a canary's percentage must be above 0, and at most 100")
    pointer = _pointer_to(version, accept)
    if not accept and (trial := _on_trial(store, name)) and _same_report(trial, pointer):
        pointer = pointer.model_copy(update={"accepted": trial.accepted})
    manifest, report = approved(version, pointer)
    version.verify_weights(manifest)  # never point at what cannot be served

    def next_entry() -> Pointer | None:
        if accept and not (automatic or on_trial):  # whatever is live now
            return pointer
        current = live(store, name)
        if current and automatic and (current.action == "rollback" or current.candidate):
            return None
        unchecked = not (accept or (current and _same_report(current.candidate, pointer)))
        if current and unchecked and current.version not in (_compared(report), version.number):
            raise NotComparedError(
                f"{version} was not compared with version {current.version}, which is live now: "
                f"run `gptclf gate {name} {version.number}`"
            )
        if not on_trial:
            return pointer
        if current is None or current.version == version.number:
            state = f"{version} is live already" if current else f"{name} has no live version"
            raise InputError(f"a trial runs beside another version that is live, and {state}")
        approval = pointer.model_dump(include=set(Approval.model_fields))
        return current.model_copy(update={"candidate": Candidate(**approval, percent=canary)})

    return _extend(store, name, next_entry)


def release(store: Store, name: str) -> bool:
    """End the hold that a rollback began. Return False if there is none."""

    def next_entry() -> Pointer | None:
        current = live(store, name)
        if current is None or current.action != "rollback":
            return None
        return current.model_copy(update={"action": "release", "created": datetime.now(UTC)})

    store.version(check_name(name))
    return _extend(store, name, next_entry)


def roll_back(store: Store, name: str, to: int | None = None) -> Version:
    """End a trial, or else undo the last promotion. `to` is any version that has been live."""
    if "@" in name:  # which could mean the version to leave, or the one to go to
        raise InputError("rollback takes a name alone. Give the version to go back to with --to")
    store.version(name)
    log = read_log(store, name)
    target = _previous(store, name, log) if to is None else to
    earlier = next((entry for entry in reversed(log.entries) if entry.version == target), None)
    if earlier is None and log.whole:
        raise InputError(f"{name} version {target} has never been live")
    version = store.version(name, target)
    try:
        earlier = earlier or _pointer_to(version)  # its entry is lost, so the gate must vouch
        version.verify_weights(approved(version, earlier)[0])
    except (DamagedError, RefusedError) as error:
        raise type(error)(f"{error}. So {version} cannot be served: give --to another") from None

    def next_entry() -> Pointer:
        current = live(store, name) if to is None else None
        if current and current.version not in (log.recent[-1].version, target):
            raise GptclfError(
                f"{name} version {current.version} went live meanwhile, so nothing was rolled "
                f"back. To leave that one too, give --to {target}"
            )
        changes = {"action": "rollback", "created": datetime.now(UTC), "candidate": None}
        return earlier.model_copy(update=changes)

    _extend(store, name, next_entry)
    return version


def prunable(store: Store, name: str, keep: int) -> list[Version]:
    """List the old versions that are not live, on trial, next for a rollback, or in use.

    The newest always stays: it has the rows' splits, and no number is ever given twice.
    """
    store.version(check_name(name))
    try:
        needed = store.jobs(name).versions_in_use(datetime.now(UTC))
    except DamagedError as error:
        store.folder.skip(f"{error}, so every version of {name} stays")
        return []
    log = read_log(store, name)
    if len(standing := log.standing()) < 2 and not log.whole:
        store.folder.skip(f"the log of {name} does not show what a rollback needs, so all stays")
        return []
    needed.update(standing[-2:])
    needed.update(entry.candidate.version for entry in log.recent[-1:] if entry.candidate)
    return [v for v in list(store.versions(name))[max(keep, 1) :] if v.number not in needed]


def prune(store: Store, name: str, keep: int) -> list[Version]:
    """Versions are marked, and only then checked again, so a promotion cannot slip between."""
    _finish_killed_prunes(store, name)
    if not (marked := prunable(store, name, keep)):
        return []
    marks = [f"{_marks(name)}/{version.number}-{uuid4().hex}" for version in marked]
    try:
        for mark in marks:
            store.folder.create(mark, b"")
        # Repeat the last entry, so that a move which is under way has to look again. If the next
        # number is taken, that entry does as well.
        for last in _numbers(store, name)[-1:]:
            _write_entry(store, name, last + 1, _entry(store, name, last))
        doomed = [version for version in prunable(store, name, keep) if version in marked]
        for version in doomed:
            version.delete()
    finally:
        for mark in marks:
            store.folder.delete(mark)
    return doomed


def _finish_killed_prunes(store: Store, name: str) -> None:
    for mark, stat in store.folder.walk(_marks(name)).items():
        if time.time() - stat.modified > SECONDS_UNTIL_ABANDONED:
            number = mark.rpartition("/")[2].partition("-")[0]
            if number.isdecimal() and not (version := store.at(name, int(number))).prepared:
                version.delete()
            store.folder.delete(mark)


def _require_kept(store: Store, name: str, number: int) -> None:
    folder = _marks(name)
    marks = [f"{folder}/{m}" for m in store.folder.names(folder) if m.startswith(f"{number}-")]
    version = store.version(name, number)  # after the marks, which a prune removes last
    if store.folder.exists(f"{version.key}/pruning"):  # the mark of 0.3.0
        marks.append(f"{version.key}/pruning")
    if marks:
        mark = store.folder.location(marks[0])
        raise InputError(f"{version} is being pruned. If no `gptclf prune` runs, delete {mark}")


def _previous(store: Store, name: str, log: Log) -> int:
    """Return the live version during a trial, or else the one that it replaced."""
    if log.recent and log.recent[-1].candidate:
        return log.recent[-1].version
    if len(stack := log.standing()) > 1:
        return stack[-2]
    if log.whole:
        raise InputError(f"{name} has no earlier live version to go back to")
    # Unless it was waived, a promotion replaced the version that its report compared it with.
    first = log.recent[0] if log.recent else None
    if first and first.action == "promote" and not first.accepted and [first.version] == stack:
        with store.folder.skipping():
            report = store.at(name, first.version).report(first.report, first.report_hash)
            if compared := _compared(report):
                return compared
    raise DamagedError(
        f"an entry in {store.folder.location(_log(name))} is lost, so the version to go back to is "
        f"not known. Choose it from `gptclf list`, and run `gptclf rollback {name} --to VERSION`"
    )


def _on_trial(store: Store, name: str) -> Candidate | None:
    with suppress(DamagedError):  # a waiver may replace a lost entry
        if pointer := live(store, name):
            return pointer.candidate
    return None


def _same_report(one: Approval | None, other: Approval) -> bool:
    return one is not None and one.report_hash == other.report_hash


def _compared(report: GateReport) -> int | None:
    fitness = report.fitness
    return fitness.comparison.live if fitness and fitness.comparison else None


def _pointer_to(version: Version, accept: str | None = None) -> Pointer:
    if not (reports := version.reports()):
        raise RefusedError(f"{version} has not been gated: run `gptclf gate {version.name}`")
    return Pointer(
        created=datetime.now(UTC),
        action="promote",
        version=version.number,
        report=reports[-1],
        report_hash=version.report_hash(reports[-1]),
        accepted=accept,
    )


def _extend(store: Store, name: str, next_entry: Callable[[], Pointer | None]) -> bool:
    """Add the entry that follows from the log. If another writer is first, ask again."""
    while True:
        last = max(_numbers(store, name), default=0)
        if (pointer := next_entry()) is None:
            return False
        for approval in filter(None, (pointer, pointer.candidate)):
            _require_kept(store, name, approval.version)
        _signal(store)
        if _write_entry(store, name, last + 1, pointer):
            with suppress(GptclfError):  # the move is made
                _signal(store)
            return True


def _signal(store: Store) -> None:
    if is_uri(store):
        store.folder.replace(SIGNAL, uuid4().hex.encode())


def _write_entry(store: Store, name: str, number: int, pointer: Pointer) -> bool:
    """Write an entry and its spare copy. Return False if the number is taken."""
    key = f"{_log(name)}/{number}"
    if not store.folder.create(f"{key}.json", pointer.to_bytes()):
        return False
    with suppress(GptclfError):
        store.folder.replace(f"{key}.copy", pointer.to_bytes())
    return True


def _entry(store: Store, name: str, number: int) -> Pointer:
    key = f"{_log(name)}/{number}"
    try:
        return store.folder.load(f"{key}.json", Pointer)
    except DamagedError as error:
        with suppress(DamagedError):
            spare = store.folder.load(f"{key}.copy", Pointer)
            store.folder.skip(f"{error}. Its copy was read instead")
            return spare
        raise


def _numbers(store: Store, name: str) -> list[int]:
    return store.folder.numbers(_log(name), r"\.(json|copy)")


def _log(name: str) -> str:
    return f"classifiers/{check_name(name)}/live"


def _marks(name: str) -> str:
    return f"classifiers/{check_name(name)}/pruning"
