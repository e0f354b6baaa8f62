"""From a base's name to a folder that holds its files."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from gptclf.errors import InputError, UnreachableError
from gptclf.model.checkpoint import checkpoint_files, read_shape
from gptclf.model.tokenizer import OPTIONAL_FILES, tokenizer_files

_FILES = ["model*.safetensors", "model.safetensors.index.json", "tokenizer.json"]
_FILES += ["config.json", "vocab.json", "merges.txt", *OPTIONAL_FILES]


def locate_base(base: str, *, weights: bool = True) -> Path:
    """A local folder as it is, or a Hugging Face id. A cached model needs no network."""
    if Path(base).is_dir():
        return Path(base)
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", base):
        raise InputError(f"the base {base!r} is neither a folder nor a Hugging Face id")
    files = [name for name in _FILES if weights or "safetensors" not in name]
    try:
        folder = Path(snapshot_download(base, allow_patterns=files, local_files_only=True))
        (checkpoint_files if weights else tokenizer_files)(folder)
    except (OSError, ValueError):  # not cached, or only in part
        read_shape(_download(base, ["config.json"]))  # refuse before fetching gigabytes
        folder = _download(base, files)
    return folder


def _download(base: str, files: list[str]) -> Path:
    try:
        return Path(snapshot_download(base, allow_patterns=files))
    except GatedRepoError:
        raise InputError(f"the base {base!r} is gated: accept its terms and set HF_TOKEN") from None
    except RepositoryNotFoundError:
        raise InputError(f"the base {base!r} is neither a folder nor on Hugging Face") from None
    except Exception as error:  # the hub's client has no common class for network failures
        cause = str(error).strip().partition("\n")[0]
        raise UnreachableError(f"could not download the base {base!r}: {cause}") from None
