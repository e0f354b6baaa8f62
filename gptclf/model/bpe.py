"""Text to token ids and back, by a checkpoint's own files. No text becomes a special token."""

from collections.abc import Mapping, Sequence
from typing import Any

import tiktoken
import tokenizers
from tiktoken_ext.openai_public import r50k_pat_str

from gptclf.hashing import hash_json

# The files spell each byte as a visible character: itself if it is one, else U+0100 onwards.
_VISIBLE = [b for b in range(256) if chr(b).isprintable() and b != ord(" ")]
_HIDDEN = [b for b in range(256) if b not in _VISIBLE]
_SPELLING = {chr(b): b for b in _VISIBLE} | {chr(256 + n): b for n, b in enumerate(_HIDDEN)}
_TO_LATIN1 = str.maketrans(_SPELLING)


class Gpt2Bpe:
    """GPT-2's byte-level BPE, in tiktoken."""

    def __init__(self, vocabulary: Mapping[str, int], merges: Sequence[Sequence[str]]) -> None:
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
        self.hash = hash_json([pieces, self._ids])

    def encode(self, text: str) -> list[int]:
        return [self._ids[rank] for rank in self._encoding.encode_ordinary(text)]

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(self._bytes.get(token, b"") for token in tokens).decode(errors="replace")


class OtherBpe:
    """Any other byte-level BPE, by the tokenizers library: each splits text in its own way."""

    def __init__(self, serialized: str, content: Mapping[str, Any]) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(serialized)
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(error) from None
        self._tokenizer.encode_special_tokens = True  # which means: as plain text
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        model = content["model"]
        rules = [content.get("normalizer"), content["pre_tokenizer"], model.get("ignore_merges")]
        added = [(token["id"], token["content"]) for token in content.get("added_tokens", [])]
        self.hash = hash_json([model["vocab"], merges_of(model["merges"]), added, *rules])

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens)))

    def opening(self) -> list[int]:
        """The tokens that the checkpoint puts before any text."""
        encoded = self._tokenizer.encode("a")
        return list(encoded.ids[: encoded.special_tokens_mask.index(0)])


def merges_of(merges: Sequence[str | list[str]]) -> list[list[str]]:
    """Files spell a merge as "a b" or as ["a", "b"]."""
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]


def is_gpt2s(content: Mapping[str, Any]) -> bool:
    """Whether a tokenizer.json does nothing that GPT-2's does not."""
    splitter = content.get("pre_tokenizer") or {}
    return (
        splitter.get("type") == "ByteLevel"
        and splitter.get("use_regex", True)
        and not splitter.get("add_prefix_space")
        and not content.get("normalizer")
        and not content["model"].get("ignore_merges")
        and not (content.get("post_processor") or {}).get("special_tokens")
        and (content.get("post_processor") or {}).get("type") != "Sequence"
        and all(token["special"] for token in content.get("added_tokens", []))
        and content["model"]["vocab"].keys() >= _SPELLING.keys()
    )
