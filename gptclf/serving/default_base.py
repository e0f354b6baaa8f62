"""Which base generates for a request that names none.

The process that starts the server asks this too. For a base in the store it then imports no torch,
which would take half a gigabyte for as long as the server runs.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from gptclf.errors import GptclfError, InputError
from gptclf.records.gate import BaseRef
from gptclf.store.live import live
from gptclf.store.store import Store, Version

if TYPE_CHECKING:
    import torch

    from gptclf.model.checkpoint import Base

type DefaultBase = tuple[str, Callable[[torch.device], Base]]  # a base's id, and how to load it


def find_default_base(store: Store, wanted: str | None) -> DefaultBase:
    """Find the base with the wanted id, in the store if a classifier uses it.

    With no id, take the base of the first live classifier, or else of the first prepared one.
    """
    for version in _live_versions_first(store):
        for record in version.plan, version.manifest:
            with suppress(GptclfError):  # one damaged record must not stop the server
                ref = record().base
                if wanted in (None, ref.id):
                    return ref.id, partial(_stored_base, store, ref)
                break
    if wanted is None:
        raise InputError(f"{store} holds no classifier: run one, or give --base")
    from gptclf.model.checkpoint import checkpoint_files, load_base, read_config
    from gptclf.model.hub import locate_base

    folder = locate_base(wanted).absolute()
    read_config(folder)  # these two refuse a bad folder now, before anything is loaded
    checkpoint_files(folder)
    return wanted, partial(load_base, folder)


def _stored_base(store: Store, ref: BaseRef, device: torch.device) -> Base:
    from gptclf.inference.load import stored_base

    return stored_base(store, ref, device)


def _live_versions_first(store: Store) -> Iterator[Version]:
    """Yield each classifier's live version, and then the versions of those that have none."""
    others = []
    for name in store.names():
        pointer = None
        with suppress(GptclfError):
            pointer = live(store, name)
        if pointer:
            yield store.at(name, pointer.version)
        else:
            others.append(name)
    for name in others:
        yield from store.versions(name)
