"""GPT-2's byte-level BPE in tiktoken, built from a checkpoint's own files."""

import json
from collections.abc import Sequence
from pathlib import Path

import tiktoken
from tiktoken_ext.openai_public import r50k_pat_str

from gptclf.errors import InputError
from gptclf.hashing import hash_json

END_OF_TEXT = "<|endoftext|>"

# The files spell each byte as a visible character: itself if it is one, else U+0100 onwards.
_VISIBLE = [b for b in range(256) if chr(b).isprintable() and b != ord(" ")]
_HIDDEN = [b for b in range(256) if b not in _VISIBLE]
_SPELLING = {chr(b): b for b in _VISIBLE} | {chr(256 + n): b for n, b in enumerate(_HIDDEN)}
_TO_LATIN1 = str.maketrans(_SPELLING)


class Tokenizer:
    """Users' text is always plain text: nothing typed can become a special token."""

    def __init__(self, vocabulary: dict[str, int], merges: Sequence[Sequence[str]]) -> None:
        # tiktoken merges in order of rank, so ranks follow the merges and then map to ids.
        pieces = list(dict.fromkeys([*_SPELLING, *(left + right for left, right in merges)]))
        spelled = [piece.translate(_TO_LATIN1).encode("latin-1") for piece in pieces]
        self._ids = [vocabulary[piece] for piece in pieces]
        self._encoding = tiktoken.Encoding(
            "checkpoint",
            pat_str=r50k_pat_str,
            mergeable_ranks={piece: rank for rank, piece in enumerate(spelled)},
            special_tokens={},
        )
        self._bytes = dict(zip(self._ids, spelled, strict=True))
        self.end_of_text = vocabulary[END_OF_TEXT]
        self.size = max(*self._ids, self.end_of_text) + 1
        self.longest_token = max(map(len, spelled))  # in bytes
        self.hash = hash_json([pieces, self._ids, self.end_of_text])

    def encode(self, text: str) -> list[int]:
        return [self._ids[rank] for rank in self._encoding.encode_ordinary(text)]

    def encode_start(self, text: str, most: int) -> tuple[list[int], bool]:
        """A text's first tokens, and whether it has more. The work does not grow with the text."""
        tokens = self.encode(text[: (most + 1) * self.longest_token])
        return tokens[:most], len(tokens) > most

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of the tokens. Special tokens have none."""
        return b"".join(self._bytes.get(token, b"") for token in tokens).decode(errors="replace")


def tokenizer_files(folder: Path) -> list[Path]:
    for names in (["tokenizer.json"], ["vocab.json", "merges.txt"]):
        if all((folder / name).is_file() for name in names):
            return [folder / name for name in names]
    raise InputError(f"{folder} has no tokenizer.json, and no vocab.json with merges.txt")


def load_tokenizer(folder: Path) -> Tokenizer:
    first, *rest = tokenizer_files(folder)
    try:
        content = json.loads(first.read_bytes())
        if rest:
            lines = rest[0].read_text("utf-8").splitlines()
            vocabulary, merges = content, [m for m in lines if m and not m.startswith("#version")]
        else:
            splitter = content.get("pre_tokenizer") or {}
            added = content.get("added_tokens", [])
            unsupported = {
                "model.type": content["model"].get("type", "BPE") != "BPE",
                "normalizer": content.get("normalizer"),
                "pre_tokenizer.type": splitter.get("type") != "ByteLevel",
                "pre_tokenizer.add_prefix_space": splitter.get("add_prefix_space"),
                "pre_tokenizer.use_regex": not splitter.get("use_regex", True),
                "added_tokens": any(not token["special"] for token in added),
            }
            if names := [name for name, found in unsupported.items() if found]:
                raise ValueError(f"it differs in {', '.join(names)}")
            vocabulary = content["model"]["vocab"] | {t["content"]: t["id"] for t in added}
            merges = content["model"]["merges"]
        return Tokenizer(vocabulary, [m.split(" ") if isinstance(m, str) else m for m in merges])
    except KeyError as error:
        raise InputError(f"{first} is not a GPT-2 tokenizer: it lacks {error}") from None
    except ValueError as error:
        raise InputError(f"{first} is not a GPT-2 tokenizer: {error}") from None
