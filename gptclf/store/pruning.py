"""Deletes old versions, and never one that is live, next in line for a rollback, or in use."""

from datetime import UTC, datetime

from gptclf.store.live import fence, history, standing
from gptclf.store.store import Store
from gptclf.store.version import Version


def prunable(store: Store, name: str, keep: int) -> list[Version]:
    """The newest always stays: it has the rows' sides, and no number is ever given twice."""
    store.version(name)
    now = datetime.now(UTC)
    needed = {job.version for job in store.jobs(name) if job.alive(now)}
    needed.update(standing(history(store, name))[-2:])
    return [v for v in list(store.versions(name))[max(keep, 1) :] if v.number not in needed]


def prune(store: Store, name: str, keep: int) -> list[Version]:
    """Versions are marked, and only then checked again, so a promotion cannot slip between."""
    if not (marked := prunable(store, name, keep)):
        return []
    for version in marked:
        version.mark_for_pruning()
    fence(store, name)
    doomed = [version for version in prunable(store, name, keep) if version in marked]
    for version in doomed:
        version.delete()
    for version in marked:
        version.unmark()
    return doomed
