"""A store on S3. An object appears whole, and a conditional PUT settles who was first."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

from botocore.exceptions import ClientError

from gptclf import s3
from gptclf.errors import DamagedError
from gptclf.store.files import Files, Loaded
from gptclf.store.folder import Folder


class Bucket(Files):
    """It holds no connection and no credentials, so it can be sent to a worker."""

    def __init__(self, uri: str, *, patient: bool = True) -> None:
        self.bucket, prefix = s3.split_uri(uri)
        self.prefix = prefix and f"{prefix}/"
        self.patient = patient

    def location(self, key: str) -> str:
        return f"s3://{self.bucket}/{self.prefix}{key}".rstrip("/")

    def exists(self, key: str) -> bool:
        return self._head(key) is not None

    def names(self, key: str) -> list[str]:
        names = {name.rstrip("/") for name in self._list(key, Delimiter="/")}
        return sorted(name for name in names if name[:1] not in ("", "."))

    @contextmanager
    def reading(self, key: str) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as file:
            self._download(key, file)
            file.seek(0)
            yield file

    def create(self, key: str, content: bytes) -> bool:
        mark = {"writer": uuid4().hex}
        with self._client(key) as client:
            while True:
                try:
                    client.put_object(**self._at(key), Body=content, Metadata=mark, IfNoneMatch="*")
                    return True
                except ClientError as error:
                    if error.response["ResponseMetadata"]["HTTPStatusCode"] not in (409, 412):
                        raise
                # If the reply to a PUT was lost, its repeat finds the key taken, by this writer.
                if found := self._head(key):
                    return mark["writer"] in found["Metadata"].values()

    @contextmanager
    def replacing(self, key: str) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as file:
            yield file
            file.seek(0)
            self._upload(key, file)

    def create_copies(self, key: str, files: Iterable[Path]) -> None:
        """S3 cannot move a folder into place, but no plan names this one until it is whole."""
        present = self.names(key)
        # The largest first, so that an index never precedes the shards that it lists.
        for path in sorted(files, key=lambda path: -path.stat().st_size):
            if path.name not in present:
                with path.open("rb") as file:
                    self._upload(f"{key}/{path.name}", file)

    def load_copies(self, key: str, load: Callable[[Path], Loaded]) -> Loaded:
        """Such folders are named by hash, so a machine downloads each one once."""
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gptclf")
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # a suite can quote users' texts
        cache = Folder(root)
        if cache.exists(key):
            try:
                return cache.load_copies(key, load)
            except DamagedError:
                cache.delete(key)
        with cache.filling(key) as staged:
            for name in self.names(key):
                with (staged / name).open("wb") as file:
                    self._download(f"{key}/{name}", file)
        return cache.load_copies(key, load)

    def delete(self, key: str) -> None:
        for found in [*(f"{key}/{name}" for name in self._list(key)), key]:
            with self._client(found) as client:
                client.delete_object(**self._at(found))

    def _read(self, key: str) -> bytes:
        with self._client(key) as client:
            return bytes(client.get_object(**self._at(key))["Body"].read())

    def _head(self, key: str) -> Any:
        try:
            with self._client(key) as client:
                return client.head_object(**self._at(key))
        except FileNotFoundError:
            return None

    def _list(self, key: str, **how: str) -> list[str]:
        prefix = f"{self.prefix}{key}/"
        with self._client(key) as client:
            pages = client.get_paginator("list_objects_v2")
            found = pages.paginate(Bucket=self.bucket, Prefix=prefix, **how)
            names = found.search("[Contents[].Key, CommonPrefixes[].Prefix][]")
            return [name.removeprefix(prefix) for name in names if name]

    def _upload(self, key: str, file: IO[bytes]) -> None:
        with self._client(key) as client:
            client.upload_fileobj(file, **self._at(key))

    def _download(self, key: str, file: IO[bytes]) -> None:
        with self._client(key) as client:
            client.download_fileobj(Fileobj=file, **self._at(key))

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.prefix + key}

    @contextmanager
    def _client(self, key: str) -> Iterator[Any]:
        with s3.reaching(self.location(key)):
            yield s3.client(patient=self.patient)
