"""Finds the folder of a base, and downloads it from Hugging Face if need be."""

import re
from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from gptclf.errors import InputError, UnreachableError, first_line
from gptclf.model.checkpoint import checkpoint_files, read_config
from gptclf.model.tokenizer import OPTIONAL_FILES, load_tokenizer, tokenizer_files

_SMALL_FILES = ["config.json", "tokenizer.json", "vocab.json", "merges.txt", *OPTIONAL_FILES]
# Not Mistral's consolidated.safetensors, which holds the same weights again.
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
# In seconds. With HF_HUB_ETAG_TIMEOUT set to mean "never", the hub's client overflows its poll.
_LONGEST_TIMEOUT = 2_000_000
_HUB_NAME = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?:@(\w[\w.+-]*(?:/\w[\w.+-]*)*))?")


def split_revision(base: str) -> tuple[str, str | None]:
    """Split ID@REVISION. A folder has no revision, whatever its name."""
    found = None if Path(base).is_dir() else _HUB_NAME.fullmatch(base)
    return (found[1], found[2]) if found else (base, None)


def locate_base(base: str, *, weights: bool = True) -> Path:
    """Return the folder that holds the base. A model that is cached needs no network."""
    if Path(base).is_dir():
        return Path(base)
    if not _HUB_NAME.fullmatch(base):
        raise InputError(
            f"the base {base!r} is neither a folder nor a Hugging Face ID or ID@REVISION"
        )
    name, revision = split_revision(base)
    files = _SMALL_FILES + _WEIGHTS if weights else _SMALL_FILES
    try:
        folder = Path(
            snapshot_download(name, revision=revision, allow_patterns=files, local_files_only=True)
        )
        (checkpoint_files if weights else tokenizer_files)(folder)
    except OSError, ValueError:  # not cached, or only in part
        folder = _download(name, revision, _SMALL_FILES)
        commit = folder.name  # a branch may move between two downloads
        if not any((folder / file).is_file() for file in ("tokenizer.json", "vocab.json")):
            _download(name, commit, ["tokenizer.model"])  # which the refusal says how to convert
        _require_supported(folder)
        if weights:
            checkpoint_files(_download(name, commit, _WEIGHTS))
    return folder


def _require_supported(folder: Path) -> None:
    """Refuse a base before its gigabytes are fetched."""
    read_config(folder)
    tokenizer = load_tokenizer(folder)
    if tokenizer.chat_template:
        tokenizer.encode_chat([{"role": "user", "content": "Hello"}])


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT)
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except GatedRepoError:
        raise InputError(f"the base {name!r} is gated: accept its terms and set HF_TOKEN") from None
    except RepositoryNotFoundError:
        raise InputError(f"the base {name!r} is neither a folder nor on Hugging Face") from None
    except RevisionNotFoundError:
        raise InputError(f"the base {name!r} has no branch, tag or commit {revision!r}") from None
    except Exception as error:  # the hub's client has no common class for network failures
        cause = first_line(error)
        raise UnreachableError(f"could not download the base {name!r}: {cause}") from None
