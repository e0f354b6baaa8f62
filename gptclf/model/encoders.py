"""Turns plain text into tokens and back: GPT-2's in tiktoken, and any other in tokenizers."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal

import tiktoken
import tokenizers
from tiktoken_ext.openai_public import r50k_pat_str

from gptclf.records import hash_json

# What comes before a text. SentencePiece puts a space before a text that follows nothing. Some of
# its conversions do so after a special token too, and none does inside a text.
After = Literal["nothing", "special", "text"]

# The files spell each byte as a visible character: itself if it is one, else U+0100 onwards.
_VISIBLE = [b for b in range(256) if chr(b).isprintable() and b != ord(" ")]
_HIDDEN = [b for b in range(256) if b not in _VISIBLE]
_SPELLING = {chr(b): b for b in _VISIBLE} | {chr(256 + n): b for n, b in enumerate(_HIDDEN)}
_TO_LATIN1 = str.maketrans(_SPELLING)

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_LONGEST_BLANK = 2**16  # tiktoken's pattern overflows its stack on a million spaces


class Gpt2Bpe:
    """GPT-2's byte-level BPE, in tiktoken."""

    byte_level = True

    def __init__(
        self,
        vocabulary: dict[str, int],
        merges: Sequence[str | list[str]],
        special: Mapping[str, int],
    ) -> None:
        self._vocabulary, self._merges, self._special = vocabulary, _pairs(merges), special
        # tiktoken merges in order of rank, so ranks follow the merges and then map to ids.
        pieces = list(dict.fromkeys([*_SPELLING, *(left + right for left, right in self._merges)]))
        spelled = [piece.translate(_TO_LATIN1).encode("latin-1") for piece in pieces]
        self._ids = [vocabulary[piece] for piece in pieces]
        self._encoding = tiktoken.Encoding(
            "checkpoint",
            pat_str=r50k_pat_str,
            mergeable_ranks={piece: rank for rank, piece in enumerate(spelled)},
            special_tokens={},
        )
        self._bytes = dict(zip(self._ids, spelled, strict=True))
        self._bytes |= {token: spelling.encode() for spelling, token in special.items()}
        self.hash = hash_json([pieces, self._ids])

    def encode(self, text: str, after: After) -> list[int]:
        places = range(_LONGEST_BLANK, len(text), _LONGEST_BLANK)
        cuts = [at for at in places if text[at - _LONGEST_BLANK : at].isspace()]
        return [
            self._ids[rank]
            for start, end in pairwise([0, *cuts, len(text)])
            for rank in self._encoding.encode_ordinary(text[start:end])
        ]

    def decode(self, tokens: Sequence[int], continuing: bool) -> str:
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")

    def bytes_of(self, token: int) -> bytes:
        return self._bytes.get(token, b"")

    def opening(self) -> list[int]:
        return []

    def to_json(self, after: After) -> str:
        merges = [(left, right) for left, right in self._merges]
        built = tokenizers.ByteLevelBPETokenizer(self._vocabulary, merges)
        built.add_special_tokens(list(self._special))
        return str(built.to_str())


class LibraryEncoder:
    """Any tokenizer.json, by the tokenizers library."""

    def __init__(self, serialized: str, content: Mapping[str, Any]) -> None:
        try:
            whole = tokenizers.Tokenizer.from_str(serialized)
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(error) from None
        whole.no_truncation()
        whole.no_padding()
        model, added = content["model"], content.get("added_tokens", [])
        self.byte_level = is_byte_level(content)
        self._whole = whole
        self._by_position = {"nothing": whole, "special": whole, "text": whole}
        self._added = {token["id"]: token["content"] for token in added}
        self._byte_fallback = bool(model.get("byte_fallback"))
        self._respelled: dict[int, list[int]] = {}
        if self.byte_level:
            rules = [content.get("normalizer"), content["pre_tokenizer"]]
            tables = [model["vocab"], _pairs(model["merges"]), list(self._added.items())]
            self.hash = hash_json([*tables, *rules, model.get("ignore_merges")])
        else:
            # As the library writes it, so that neither defaults nor older spellings count.
            saved = json.loads(whole.to_str())
            steps = ["added_tokens", "normalizer", "pre_tokenizer", "model", "decoder"]
            self.hash = hash_json([saved[step] for step in steps])
            self._by_position["special"] = _variant(whole, saved, "special")
            self._by_position["text"] = _variant(whole, saved, "text")
            self._respelled = _plain_spellings(whole, saved)
        for tokenizer in self._by_position.values():
            tokenizer.encode_special_tokens = True  # which means: as plain text
        self._anchor = self.encode("a", "nothing")

    def encode(self, text: str, after: After) -> list[int]:
        # Unlike `encode`, this works out no offsets, and lets other threads run.
        encoded = self._by_position[after].encode_batch_fast([text], add_special_tokens=False)
        tokens: list[int] = encoded[0].ids
        if self._respelled.keys().isdisjoint(tokens):
            return tokens
        return [plain for token in tokens for plain in self._respelled.get(token, [token])]

    def decode(self, tokens: Sequence[int], continuing: bool) -> str:
        # A decoder treats the first token differently, so another word takes that place.
        before = self._anchor if continuing and not self.byte_level else []
        text: str = self._whole.decode([*before, *tokens], skip_special_tokens=False)
        if before:
            text = text.removeprefix(self._whole.decode(before, skip_special_tokens=False))
        if self._byte_fallback and "\ufffd" in text:
            # One unfinished character makes the library give up on all the bytes next to it,
            # which would take back a newline that a stream has already sent.
            exact = b"".join(map(self.bytes_of, tokens)).decode(errors="replace")
            return exact if continuing or text.startswith(" ") else exact.removeprefix(" ")
        return text

    def bytes_of(self, token: int) -> bytes:
        piece: str = self._whole.id_to_token(token) or ""
        if self.byte_level:
            if token in self._added or not _SPELLING.keys() >= set(piece):
                return piece.encode()
            return piece.translate(_TO_LATIN1).encode("latin-1")
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        alone, followed = (
            str(self._whole.decode(self._anchor + more, skip_special_tokens=False))
            for more in ([], [token])
        )
        return followed.removeprefix(alone).encode()

    def opening(self) -> list[int]:
        """The tokens that the checkpoint puts before any text."""
        encoded = self._whole.encode("a")
        return list(encoded.ids[: encoded.special_tokens_mask.index(0)])

    def to_json(self, after: After) -> str:
        return str(self._by_position[after].to_str())


def is_byte_level(content: Mapping[str, Any]) -> bool:
    decoder = (content.get("decoder") or {}).get("type")
    return bool(content["model"].get("type", "BPE") == "BPE" and decoder == "ByteLevel")


def is_gpt2s(content: Mapping[str, Any]) -> bool:
    """Whether a tokenizer.json does nothing that GPT-2's does not."""
    splitter = content.get("pre_tokenizer") or {}
    return (
        is_byte_level(content)
        and splitter.get("type") == "ByteLevel"
        and splitter.get("use_regex", True)
        and not splitter.get("add_prefix_space")
        and not content.get("normalizer")
        and not content["model"].get("ignore_merges")
        and not (content.get("post_processor") or {}).get("special_tokens")
        and (content.get("post_processor") or {}).get("type") != "Sequence"
        and all(token["special"] for token in content.get("added_tokens", []))
        and content["model"]["vocab"].keys() >= _SPELLING.keys()
    )


def _pairs(merges: Sequence[str | list[str]]) -> list[list[str]]:
    """Files spell a merge as "a b" or as ["a", "b"]."""
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]


def _variant(
    whole: tokenizers.Tokenizer, saved: Mapping[str, Any], after: After
) -> tokenizers.Tokenizer:
    """Return a tokenizer for text that follows something. It shares the vocabulary of `whole`."""
    steps = {name: _following(saved[name], after) for name in ("normalizer", "pre_tokenizer")}
    if all(step == saved[name] for name, step in steps.items()):
        return whole
    empty = {"model": {"type": "BPE", "vocab": {}, "merges": []}, "added_tokens": []}
    variant = tokenizers.Tokenizer.from_str(json.dumps({**saved, **steps, **empty}))
    variant.model = whole.model
    variant.add_tokens([token for _, token in sorted(whole.get_added_tokens_decoder().items())])
    return variant


def _following(step: dict[str, Any] | None, after: After) -> dict[str, Any] | None:
    """Change a normalizer or a pre-tokenizer so that it adds no space where it would add none."""
    if step is None or (step["type"] == "Prepend" and after == "text"):
        return None
    if step["type"] == "Sequence":
        key = "normalizers" if "normalizers" in step else "pretokenizers"
        return step | {key: [kept for one in step[key] if (kept := _following(one, after))]}
    if step["type"] == "Metaspace" and (
        step["prepend_scheme"] == "first" or (after == "text" and not step["split"])
    ):
        return step | {"prepend_scheme": "never"}
    return step


def _plain_spellings(whole: tokenizers.Tokenizer, saved: Mapping[str, Any]) -> dict[int, list[int]]:
    """Spell each special token by its characters, for a model that can find it in plain text.

    A Unigram model does, because the special tokens are pieces of its vocabulary like any other.
    """
    model = saved["model"]
    unknown = model.get("unk_id", whole.token_to_id(model.get("unk_token") or ""))
    return {
        token["id"]: [
            piece.id
            for character in token["content"]
            for piece in whole.model.tokenize(character)
            if piece.id != token["id"]
        ]
        for token in saved["added_tokens"]
        if token["special"] and token["id"] != unknown
    }
