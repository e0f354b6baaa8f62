"""Which version is live. A move is one new entry in a log, so it is atomic and on the record."""

from collections.abc import Callable
from datetime import UTC, datetime

from gptclf.config import check_name
from gptclf.errors import InputError, NotComparedError, RefusedError
from gptclf.gate.report import GateReport
from gptclf.store.records import Manifest, Pointer
from gptclf.store.store import Store
from gptclf.store.version import Version


def history(store: Store, name: str) -> list[Pointer]:
    """Oldest first."""
    return [_entry(store, name, number) for number in store.folder.numbers(_log(name))]


def live(store: Store, name: str) -> Pointer | None:
    numbers = store.folder.numbers(_log(name))
    return _entry(store, name, numbers[-1]) if numbers else None


def approved(version: Version, pointer: Pointer) -> tuple[Manifest, GateReport]:
    """The version's manifest and the pointer's report, if that passed exactly these bytes."""
    report = version.report(pointer.report, pointer.report_hash)
    if not (report.passed or (pointer.accepted and report.waivable)):
        waiver = ". --accept waives question 3 alone" if pointer.accepted else ""
        raise RefusedError(f"the gate refused {version}: {'; '.join(report.reasons)}{waiver}")
    if report.artifact != version.artifact_hash():
        raise RefusedError(f"{version} is not the artifact that its gate report passed")
    return version.manifest(report.artifact), report


def promote(
    store: Store, version: Version, accept: str | None = None, *, automatic: bool = False
) -> bool:
    """Make a version live, if its latest report passed it beside the version that is live now.

    `accept` waives question 3. False if the promotion is `automatic` and a rollback holds it.
    """
    if accept is not None and not accept.strip():
        raise InputError("--accept needs a reason, which goes on the record")
    if not (reports := version.reports()):
        raise RefusedError(f"{version} has not been gated: run `gptclf gate {version.name}`")
    pointer = Pointer(
        created=datetime.now(UTC),
        action="promote",
        version=version.number,
        report=reports[-1],
        report_hash=version.report_hash(reports[-1]),
        accepted=accept,
    )
    manifest, report = approved(version, pointer)
    version.weights(manifest)  # never point at what cannot be served
    fitness = report.fitness
    compared = fitness.comparison.live if fitness and fitness.comparison else None

    def next_entry(current: Pointer | None) -> Pointer | None:
        if current and automatic and current.action == "rollback":
            return None
        if current and not accept and current.version not in (compared, version.number):
            raise NotComparedError(
                f"{version} was not compared with version {current.version}, which is live now: "
                f"run `gptclf gate {version.name} {version.number}`"
            )
        return pointer

    return _extend(store, version.name, next_entry)


def release(store: Store, name: str) -> bool:
    """End the hold that a rollback began. False if there is none."""

    def next_entry(current: Pointer | None) -> Pointer | None:
        if current is None or current.action != "rollback":
            return None
        return current.model_copy(update={"action": "release", "created": datetime.now(UTC)})

    store.version(name)
    return _extend(store, name, next_entry)


def roll_back(store: Store, name: str, to: int | None = None) -> Version:
    """Undo the last promotion that still stands, or go to any version that has been live."""
    store.version(name)
    entries = history(store, name)
    if to is None:
        if len(stack := standing(entries)) < 2:
            raise InputError(f"{name} has no earlier live version to go back to")
        to = stack[-2]
    earlier = next((entry for entry in reversed(entries) if entry.version == to), None)
    if earlier is None:
        raise InputError(f"{name} version {to} has never been live")
    version = store.version(name, to)
    pointer = earlier.model_copy(update={"action": "rollback", "created": datetime.now(UTC)})
    version.weights(approved(version, pointer)[0])
    _extend(store, name, lambda current: pointer)
    return version


def standing(entries: list[Pointer]) -> list[int]:
    """The promotions that no rollback has undone. The last is live."""
    stack: list[int] = []
    for entry in entries:
        if entry.action == "rollback" and entry.version in stack:
            while stack[-1] != entry.version:
                stack.pop()
        elif stack[-1:] != [entry.version]:
            stack.append(entry.version)
    return stack


def fence(store: Store, name: str) -> None:
    """Repeat the last entry, so that a move which is under way has to look again."""
    last = store.folder.numbers(_log(name))[-1:]
    for number in last:  # if the next number is taken, that entry does as well
        store.folder.create(
            f"{_log(name)}/{number + 1}.json", _entry(store, name, number).to_bytes()
        )


def _extend(
    store: Store, name: str, next_entry: Callable[[Pointer | None], Pointer | None]
) -> bool:
    """Add the entry that follows from the last one. If another writer is first, ask again."""
    while True:
        last = max(store.folder.numbers(_log(name)), default=0)
        pointer = next_entry(_entry(store, name, last) if last else None)
        if pointer is None:
            return False
        store.version(name, pointer.version).require_kept()
        if store.folder.create(f"{_log(name)}/{last + 1}.json", pointer.to_bytes()):
            return True


def _log(name: str) -> str:
    return f"classifiers/{check_name(name)}/live"


def _entry(store: Store, name: str, number: int) -> Pointer:
    return store.folder.load(f"{_log(name)}/{number}.json", Pointer)
