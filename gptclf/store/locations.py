"""From what a user gives as `--store` to its files. It imports nothing heavy."""

from pathlib import Path

from gptclf.errors import InputError
from gptclf.s3 import is_uri
from gptclf.store.files import Files
from gptclf.store.folder import Folder


def files_at(location: str | Path, *, patient: bool = True) -> Files:
    """A folder or an S3 URI, which is not yet touched. See `s3.client` for `patient`."""
    if is_uri(location):
        from gptclf.store.bucket import Bucket

        return Bucket(str(location), patient=patient)
    root = Path(location).expanduser().absolute()
    if "working_dir_files" in root.parts:
        raise InputError(
            f"the store {location} would lie in the job's working folder, which Ray deletes: "
            "give --store an S3 URI or the full path of a shared folder"
        )
    return Folder(root)
