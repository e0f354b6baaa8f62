"""One pass over a store's file names. It tells what has changed, and spares S3 most requests."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from gptclf import s3
from gptclf.store.bucket import Bucket
from gptclf.store.folder import Folder
from gptclf.store.store import Store

_TOP = "classifiers"


@dataclass(frozen=True)
class Listing:
    store: Store
    stamps: dict[str, int]  # by folder under classifiers/; it changes when any file there does


def list_store(location: str, name: str = "") -> Listing:
    """Of one classifier, or else of all. It gives up within seconds if S3 does not answer."""
    store = Store.open(location, patient=False)
    within = f"{_TOP}/{name}/" if name else f"{_TOP}/"
    if isinstance(store.folder, Folder):
        marks = dict(_walk(store.folder, within))
    else:
        bucket = _ListedBucket(location, within)
        store, marks = Store(bucket), bucket.etags
    files = defaultdict(list)
    for key, mark in marks.items():
        files[key.split("/")[1]].append((key, mark))
    names = [name] if name else store.folder.names(_TOP)
    return Listing(store, {one: hash(frozenset(files[one])) for one in names})


def _walk(folder: Folder, within: str) -> Iterator[tuple[str, str]]:
    """It passes over what it cannot open, which then fails for its own classifier alone."""
    top = str(folder.path(within))
    for parent, _, names in os.walk(top):
        key = f"{within}{parent[len(top) + 1 :]}".rstrip("/")
        for name in names:
            with suppress(OSError):
                found = os.stat(f"{parent}/{name}")  # noqa: PTH116 (pathlib doubles the time)
                yield f"{key}/{name}", f"{found.st_ino} {found.st_size} {found.st_ctime_ns}"


class _ListedBucket(Bucket):
    """A request lists 1,000 keys, where asking each version if it was gated would take two."""

    def __init__(self, uri: str, within: str) -> None:
        super().__init__(uri, patient=False)
        with s3.reaching(self.location(within)):
            pages = s3.client(patient=False).get_paginator("list_objects_v2")
            self.etags = {
                found["Key"].removeprefix(self.prefix): found["ETag"]
                for page in pages.paginate(Bucket=self.bucket, Prefix=self.prefix + within)
                for found in page.get("Contents", ())
            }
        self._children: dict[str, set[str]] = defaultdict(set)
        for key in self.etags:
            while "/" in key:
                key, _, name = key.rpartition("/")
                self._children[key].add(name)

    def exists(self, key: str) -> bool:
        return key in self.etags

    def names(self, key: str) -> list[str]:
        return sorted(name for name in self._children.get(key, ()) if name[:1] not in ("", "."))
