"""A store on S3. An object appears whole, and a conditional PUT settles who was first."""

import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

from botocore.exceptions import BotoCoreError, ClientError

from gptclf.errors import DamagedError
from gptclf.records import Content
from gptclf.store import s3
from gptclf.store.files import Files, Stat
from gptclf.store.folder import Folder

# Larger files go in parts of this size. AWS takes 5 GB in one PUT, and 10,000 parts.
PART_BYTES = 2**26
SECONDS_UNTIL_UPLOAD_ABANDONED = 24 * 3600
_UPLOADERS = 4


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
        found = self._list(key, "[Contents[].Key, CommonPrefixes[].Prefix][]", Delimiter="/")
        names = {name.removeprefix(f"{self.prefix}{key}/").rstrip("/") for name in found}
        return sorted(name for name in names if name[:1] not in ("", "."))

    def walk(self, key: str) -> dict[str, Stat]:
        return {
            one["Key"].removeprefix(self.prefix): Stat(one["ETag"], one["LastModified"].timestamp())
            for one in self._list(key, "Contents")
        }

    @contextmanager
    def reading(self, key: str) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as file:
            self._download(key, file)
            file.seek(0)
            yield file

    def create(self, key: str, content: Content) -> bool:
        mark = {"writer": uuid4().hex}
        with self._client(key) as client:
            while True:
                try:
                    if len(content) > PART_BYTES:
                        self._create_in_parts(client, key, content, mark)
                    else:
                        client.put_object(
                            **self._at(key), Body=content[:], Metadata=mark, IfNoneMatch="*"
                        )
                    return True
                except ClientError as error:
                    # If a reply was lost, the repeat finds the key taken, by this writer.
                    taken = error.response["ResponseMetadata"]["HTTPStatusCode"] in (409, 412)
                    completed = error.response["Error"].get("Code") == "NoSuchUpload"
                    if (taken or completed) and (found := self._head(key)):
                        return mark["writer"] in found["Metadata"].values()
                    if not taken:
                        raise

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

    def load_copies[Loaded](self, key: str, load: Callable[[Path], Loaded]) -> Loaded:
        """Such folders are named by hash, so a machine downloads each one once."""

        def download(staged: Path) -> None:
            for name in self.names(key):
                with (staged / name).open("wb") as file:
                    self._download(f"{key}/{name}", file)

        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gptclf")
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # a suite can quote users' texts
        cache = Folder(root)
        was_cached = cache.exists(key)
        cache.create_folder(key, download)
        if was_cached:
            with suppress(DamagedError):
                return cache.load_copies(key, load)
            cache.delete(key)
            cache.create_folder(key, download)
        return cache.load_copies(key, load)

    def delete(self, key: str) -> None:
        for found in [*self.walk(key), key]:
            with self._client(found) as client:
                client.delete_object(**self._at(found))

    def clean_up(self) -> list[str]:
        """Abort old multipart uploads, whose parts no listing shows and S3 charges for."""
        aborted = []
        with self._client("") as client:
            pages = client.get_paginator("list_multipart_uploads")
            for upload in pages.paginate(Bucket=self.bucket, Prefix=self.prefix).search("Uploads"):
                key = upload["Key"].removeprefix(self.prefix) if upload else ""
                # Other programs may upload to the same bucket, even under the store's prefix.
                if not key.startswith(("bases/", "suites/", "scratch/", "classifiers/")):
                    continue
                at = self._at(key) | {"UploadId": upload["UploadId"]}
                with suppress(client.exceptions.NoSuchUpload):  # it has just ended
                    if _is_abandoned(client, at, upload):
                        client.abort_multipart_upload(**at)
                        aborted.append(self.location(key))
        return aborted

    def _create_in_parts(
        self, client: Any, key: str, content: Content, mark: dict[str, str]
    ) -> None:
        """boto's managed upload cannot make its last step conditional."""
        begun = client.create_multipart_upload(**self._at(key), Metadata=mark)
        at = self._at(key) | {"UploadId": begun["UploadId"]}

        def send(start: int) -> dict[str, object]:
            number, part = start // PART_BYTES + 1, content[start : start + PART_BYTES]
            sent = client.upload_part(**at, PartNumber=number, Body=part)
            return {"PartNumber": number, "ETag": sent["ETag"]}

        try:
            with ThreadPoolExecutor(_UPLOADERS) as pool:
                parts = list(pool.map(send, range(0, len(content), PART_BYTES)))
            client.complete_multipart_upload(
                **at, MultipartUpload={"Parts": parts}, IfNoneMatch="*"
            )
        except BaseException:
            with suppress(BotoCoreError, ClientError):
                s3.client(patient=False).abort_multipart_upload(**at)
            raise

    def _read(self, key: str) -> bytes:
        with self._client(key) as client:
            return bytes(client.get_object(**self._at(key))["Body"].read())

    def _head(self, key: str) -> Any:
        try:
            with self._client(key) as client:
                return client.head_object(**self._at(key))
        except FileNotFoundError:
            return None

    def _list(self, key: str, wanted: str, **how: str) -> list[Any]:
        """`wanted` is a JMESPath expression, which picks from each page."""
        with self._client(key) as client:
            pages = client.get_paginator("list_objects_v2")
            found = pages.paginate(Bucket=self.bucket, Prefix=f"{self.prefix}{key}/", **how)
            return [one for one in found.search(wanted) if one]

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
        with s3.mapping_errors(self.location(key)):
            yield s3.client(patient=self.patient)


def _is_abandoned(client: Any, at: dict[str, str], upload: dict[str, Any]) -> bool:
    """Go by its newest part too, since not every server says when an upload began."""
    parts = client.get_paginator("list_parts").paginate(**at).search("Parts[].LastModified")
    times = [when.timestamp() for when in (upload.get("Initiated"), *parts) if when]
    return bool(times) and time.time() - max(times) > SECONDS_UNTIL_UPLOAD_ABANDONED
