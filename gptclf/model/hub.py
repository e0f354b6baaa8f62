"""Finds the folder of a base, and downloads it from Hugging Face if need be."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from gptclf.errors import InputError, UnreachableError, first_line
from gptclf.model.checkpoint import checkpoint_files, read_config
from gptclf.model.tokenizer import OPTIONAL_FILES, load_tokenizer, tokenizer_files

_FILES = ["model*.safetensors", "model.safetensors.index.json", "tokenizer.json"]
_FILES += ["config.json", "vocab.json", "merges.txt", *OPTIONAL_FILES]


def locate_base(base: str, *, weights: bool = True) -> Path:
    """Return the folder that holds the base. A model that is cached needs no network."""
    if Path(base).is_dir():
        return Path(base)
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", base):
        raise InputError(f"the base {base!r} is neither a folder nor a Hugging Face id")
    small_files = [name for name in _FILES if "safetensors" not in name]
    files = _FILES if weights else small_files
    try:
        folder = Path(snapshot_download(base, allow_patterns=files, local_files_only=True))
        (checkpoint_files if weights else tokenizer_files)(folder)
    except (OSError, ValueError):  # not cached, or only in part
        folder = _download(base, small_files)
        read_config(folder)  # these two refuse a base before its gigabytes are fetched
        load_tokenizer(folder)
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
        cause = first_line(error)
        raise UnreachableError(f"could not download the base {base!r}: {cause}") from None
