"""What a new version takes over from the live one: class order, minimums and pinned examples."""

from dataclasses import dataclass

from gptclf.config import RunConfig
from gptclf.data.reader import Labelled, Row
from gptclf.errors import InputError
from gptclf.progress import Reporter
from gptclf.store.live import live
from gptclf.store.records import Pinned
from gptclf.store.store import Store


@dataclass(frozen=True)
class Terms:
    labels: list[str]  # in class order
    minimums: dict[str, float]
    pinned: Pinned | None


def settle_terms(
    store: Store,
    name: str,
    config: RunConfig,
    labels: list[str],
    pinned_file: Labelled | None,
    reporter: Reporter,
) -> Terms:
    """The run's own minimums override one by one, and 0 lifts one. Its pinned file replaces."""
    minimums, rows = config.minimums, pinned_file.rows if pinned_file else []
    pointer = live(store, name) if config.inherit or config.name is None else None
    plan = store.version(name, pointer.version).plan() if pointer else None
    # Many tasks have a train.csv, and one must not replace another by accident.
    if plan and config.name is None and set(plan.spec.labels) != set(labels):
        raise InputError(
            f"the file's name gives the name {name!r}, whose live version has other labels. "
            f"Choose another --name, or give --name {name} to replace it"
        )
    if plan and config.inherit:
        labels = [label for label in dict.fromkeys(plan.spec.labels + labels) if label in labels]
        minimums = plan.minimums | minimums
        taken = [f"{key} >= {minimums[key]:g}" for key in minimums if key not in config.minimums]
        if plan.pinned and not pinned_file:
            rows = store.pinned(plan.pinned).rows
            taken.append(f"{len(rows)} pinned examples")
        if taken:
            reporter.say(f"Inherited from the live version: {', '.join(taken)}")

    spelled = {label.casefold(): label for label in labels}

    def known(label: str, owner: str) -> str:
        if label.casefold() not in spelled:
            lift = ". If it is inherited, give --no-inherit" if plan and config.inherit else ""
            raise InputError(f"{owner} has the label {label!r}, and no training row does{lift}")
        return spelled[label.casefold()]

    kept = {}
    for key, value in minimums.items():
        score, _, label = key.partition(":")
        if value:
            kept[f"{score}:{known(label, 'a minimum')}" if label else score] = value
    rows = [Row(t, tuple(known(label, "a pinned example") for label in own)) for t, own in rows]
    return Terms(labels, kept, Pinned(rows=rows) if rows else None)
