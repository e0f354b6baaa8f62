"""Which version is live. A move is one new entry in a log, so it is atomic and on the record."""

from datetime import UTC, datetime

from gptclf.config import check_name
from gptclf.errors import InputError, RefusedError
from gptclf.store.records import Manifest, Pointer
from gptclf.store.store import Store
from gptclf.store.version import Version


def history(store: Store, name: str) -> list[Pointer]:
    """Oldest first."""
    return [_entry(store, name, number) for number in store.folder.numbers(_log(name))]


def live(store: Store, name: str) -> Pointer | None:
    numbers = store.folder.numbers(_log(name))
    return _entry(store, name, numbers[-1]) if numbers else None


def approved_manifest(version: Version, pointer: Pointer) -> Manifest:
    """The version's manifest, if the pointer's report passed exactly these bytes."""
    report = version.report(pointer.report, pointer.report_hash)
    if not report.passed:
        raise RefusedError(f"the gate refused {version}: {'; '.join(report.reasons)}")
    if report.artifact != version.artifact_hash():
        raise RefusedError(f"{version} is not the artifact that its gate report passed")
    return version.manifest(report.artifact)


def promote(store: Store, version: Version) -> None:
    """Make a version live, if its latest gate report passed it."""
    if not (reports := version.reports()):
        raise RefusedError(f"{version} has not been gated: run `gptclf gate {version.name}`")
    pointer = Pointer(
        created=datetime.now(UTC),
        action="promote",
        version=version.number,
        report=reports[-1],
        report_hash=version.report_hash(reports[-1]),
    )
    _move(store, version, pointer)


def roll_back(store: Store, name: str, to: int | None = None) -> Version:
    """Undo the last promotion that still stands, or go to any version that has been live."""
    store.version(name)
    entries = history(store, name)
    if to is None:
        standing: list[int] = []
        for entry in entries:
            if entry.action == "rollback" and entry.version in standing:
                while standing[-1] != entry.version:
                    standing.pop()
            elif standing[-1:] != [entry.version]:
                standing.append(entry.version)
        if len(standing) < 2:
            raise InputError(f"{name} has no earlier live version to go back to")
        to = standing[-2]
    earlier = next((entry for entry in reversed(entries) if entry.version == to), None)
    if earlier is None:
        raise InputError(f"{name} version {to} has never been live")
    version = store.version(name, to)
    now = datetime.now(UTC)
    _move(store, version, earlier.model_copy(update={"action": "rollback", "created": now}))
    return version


def _move(store: Store, version: Version, pointer: Pointer) -> None:
    version.weights(approved_manifest(version, pointer))  # never point at what cannot be served
    store.folder.append(_log(version.name), pointer.to_bytes())


def _log(name: str) -> str:
    return f"classifiers/{check_name(name)}/live"


def _entry(store: Store, name: str, number: int) -> Pointer:
    return store.folder.load(f"{_log(name)}/{number}.json", Pointer)
