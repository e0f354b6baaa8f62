"""A base's tokenizer: its BPE, its special tokens and its chat template."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, pairwise
from math import ceil
from pathlib import Path
from typing import Any, NoReturn

import tiktoken
import tokenizers
from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tiktoken_ext.openai_public import r50k_pat_str

from gptclf.errors import InputError
from gptclf.records import hash_json

Message = Mapping[str, str]  # role and content

END_OF_TEXT = "<|endoftext|>"
OPTIONAL_FILES = ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"]

# The files spell each byte as a visible character: itself if it is one, else U+0100 onwards.
_VISIBLE = [b for b in range(256) if chr(b).isprintable() and b != ord(" ")]
_HIDDEN = [b for b in range(256) if b not in _VISIBLE]
_SPELLING = {chr(b): b for b in _VISIBLE} | {chr(256 + n): b for n, b in enumerate(_HIDDEN)}
_TO_LATIN1 = str.maketrans(_SPELLING)

_LONGEST_BLANK = 2**16  # tiktoken's pattern overflows its stack on a million spaces
# A rough guess at a token: a word, a run of punctuation or spaces, or any other character.
_STRETCH = re.compile(r" ?(?:[A-Za-z]{1,32}|[!-/:-@\[-`{-~]{1,32})|\s{1,32}|.")
_SPARE_TOKENS = 32  # a cut changes only the last few tokens before it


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
        places = range(_LONGEST_BLANK, len(text), _LONGEST_BLANK)
        cuts = [at for at in places if text[at - _LONGEST_BLANK : at].isspace()]
        return [
            self._ids[rank]
            for start, end in pairwise([0, *cuts, len(text)])
            for rank in self._encoding.encode_ordinary(text[start:end])
        ]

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
        self.hash = hash_json([model["vocab"], _merges_of(model["merges"]), added, *rules])

    def encode(self, text: str) -> list[int]:
        # Unlike `encode`, this works out no offsets, and lets other threads run.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens)))

    def opening(self) -> list[int]:
        """The tokens that the checkpoint puts before any text."""
        encoded = self._tokenizer.encode("a")
        return list(encoded.ids[: encoded.special_tokens_mask.index(0)])


@dataclass(frozen=True)
class Tokenizer:
    """Users' text is always plain text: nothing typed can become a special token."""

    bpe: Gpt2Bpe | OtherBpe
    size: int
    longest_token: int  # in bytes
    special: dict[str, int]
    named: dict[str, str]  # bos_token and eos_token
    start: int  # what comes before a document
    opening: list[int]  # what the checkpoint itself puts before a prompt
    ends: list[int]  # any of these ends a reply
    chat_template: str | None

    @property
    def hash(self) -> str:
        chat = [self.chat_template, self.named, self.special] if self.chat_template else None
        return hash_json([self.bpe.hash, self.start, self.opening, self.ends, chat])

    def encode(self, text: str) -> list[int]:
        return self.bpe.encode(text)

    def encode_start(
        self, text: str, limit: int, normalize: Callable[[str], str] = str
    ) -> tuple[list[int], bool]:
        """Return a text's first tokens, and whether it has more.

        Little more of the text is normalized and tokenized than those tokens need.
        """
        stretches = enough = limit + _SPARE_TOKENS
        end = len(text)
        while True:
            end = _end_of_stretches(text, stretches, end)
            tokens = self.encode(normalize(text[:end]))
            if end == len(text) or len(tokens) >= enough:
                return tokens[:limit], len(tokens) > limit
            # Both are limits, because the rest of the text may be far denser in tokens.
            growth = min(1.25 * enough / max(len(tokens), 1), 6)
            stretches, end = ceil(stretches * growth), min(ceil(end * growth), len(text))

    def encode_chat(self, messages: Sequence[Message], limit: int = sys.maxsize) -> list[int]:
        """Return the tokens after which the assistant replies, or their first `limit`."""
        assert self.chat_template
        tokens: list[int] = []
        for part in render_chat(self.chat_template, messages, self.named, self.special):
            room = limit - len(tokens)
            tokens += [part] if isinstance(part, int) else self.encode_start(part, room)[0]
            if len(tokens) >= limit:
                break
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of the tokens. Special tokens have none."""
        return self.bpe.decode(tokens)


def _end_of_stretches(text: str, count: int, limit: int) -> int:
    if limit <= count:
        return limit
    following = next(islice(_STRETCH.finditer(text, 0, limit), count, None), None)
    return following.start() if following else limit


def tokenizer_files(folder: Path) -> list[Path]:
    for names in (["tokenizer.json"], ["vocab.json", "merges.txt"]):
        if all((folder / name).is_file() for name in names):
            return [folder / name for name in names + OPTIONAL_FILES if (folder / name).is_file()]
    raise InputError(f"{folder} has no tokenizer.json, and no vocab.json with merges.txt")


def load_tokenizer(folder: Path, base: Path | None = None) -> Tokenizer:
    """An adapter's folder has no model configs, and takes those of its `base`."""
    files = {file.name: file for file in [*tokenizer_files(folder), folder / "config.json"]}
    if base and not files["config.json"].is_file():
        configs = [base / "config.json", base / "generation_config.json"]
        files |= {file.name: file for file in configs if file.is_file()}
    try:
        return _build({name: file.read_text("utf-8") for name, file in files.items()})
    except KeyError as error:
        raise InputError(f"{next(iter(files.values()))} is not usable: no {error}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{next(iter(files.values()))} is not usable: {error}") from None


def _build(files: dict[str, str]) -> Tokenizer:
    config, settings, generation = (
        json.loads(files.get(f"{name}.json", "{}"))
        for name in ("config", "tokenizer_config", "generation_config")
    )
    bpe, vocabulary, special = _bpe(files, config.get("model_type"))
    named = {
        key: value["content"] if isinstance(value, dict) else value
        for key in ("bos_token", "eos_token")
        if (value := settings.get(key))
    }
    ends = {special.get(named.get("eos_token", END_OF_TEXT))}
    for found in (config.get("eos_token_id"), generation.get("eos_token_id")):
        ends.update(found if isinstance(found, list) else [found])
    ends &= set(special.values())
    if not ends:
        raise ValueError("no special token ends a text")
    template = files.get("chat_template.jinja") or settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}["default"]
    ordered = sorted(end for end in ends if end is not None)
    return Tokenizer(
        bpe=bpe,
        size=max(*vocabulary.values(), *special.values()) + 1,
        longest_token=max(map(len, vocabulary)),
        special=special,
        named=named,
        start=special.get(END_OF_TEXT, special.get(named.get("bos_token", ""), ordered[0])),
        opening=bpe.opening() if isinstance(bpe, OtherBpe) else [],
        ends=ordered,
        chat_template=template,
    )


def _bpe(
    files: dict[str, str], model_type: Any
) -> tuple[Gpt2Bpe | OtherBpe, dict[str, int], dict[str, int]]:
    """With the vocabulary, and the special tokens."""
    if "tokenizer.json" not in files:
        if model_type != "gpt2":
            raise ValueError(f"a {model_type} base needs its tokenizer.json")
        vocabulary = json.loads(files["vocab.json"])
        lines = [m for m in files["merges.txt"].splitlines() if m and not m.startswith("#version")]
        special = {END_OF_TEXT: vocabulary[END_OF_TEXT]}
        return Gpt2Bpe(vocabulary, _merges_of(lines)), vocabulary, special
    content = json.loads(files["tokenizer.json"])
    model, added = content["model"], content.get("added_tokens", [])
    decoder = (content.get("decoder") or {}).get("type")
    if model.get("type", "BPE") != "BPE" or decoder != "ByteLevel":
        raise ValueError("only byte-level BPE is supported, which SentencePiece is not")
    special = {token["content"]: token["id"] for token in added if token["special"]}
    vocabulary = model["vocab"] | {token["content"]: token["id"] for token in added}
    if _is_gpt2s(content):
        return Gpt2Bpe(vocabulary, _merges_of(model["merges"])), vocabulary, special
    return OtherBpe(files["tokenizer.json"], content), vocabulary, special


def _merges_of(merges: Sequence[str | list[str]]) -> list[list[str]]:
    """Files spell a merge as "a b" or as ["a", "b"]."""
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]


def _is_gpt2s(content: Mapping[str, Any]) -> bool:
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


TRANSCRIPT_STOPS = ("\nUser:", "\nAssistant:")

_BREAK = "\udfff"  # half a surrogate pair, which no valid text holds


def as_transcript(messages: Sequence[Message]) -> str:
    """For a base that has no template. Its reply ends at one of TRANSCRIPT_STOPS."""
    labels = {"system": "", "user": "User: ", "assistant": "Assistant: "}
    return "".join(f"{labels[m['role']]}{m['content']}\n" for m in messages) + "Assistant:"


def render_chat(
    template: str,
    messages: Sequence[Message],
    named: Mapping[str, str],
    special: Mapping[str, int],
) -> Iterator[int | str]:
    """Yield the prompt's special tokens and the texts between them.

    `named` has `bos_token` and the like.
    """
    markers = "|".join(map(re.escape, sorted(special, key=len, reverse=True)))
    inside_marker = re.compile(f"(?=(?:{markers}))(.)")
    broken = [
        {**message, "content": inside_marker.sub(rf"\1{_BREAK}", message["content"])}
        for message in messages
    ]
    try:
        text = _compiled(template).render(
            messages=broken,
            add_generation_prompt=True,
            enable_thinking=False,
            raise_exception=_refuse,
            **named,
        )
    except TemplateError as error:
        raise InputError(f"the base's chat template failed: {error}") from None
    for part in re.split(f"({markers})", text):
        yield special[part] if part in special else part.replace(_BREAK, "")


@lru_cache(maxsize=16)
def _compiled(template: str) -> Template:
    # A template is code from the checkpoint, hence the sandbox. It gets no clock: a prompt that
    # held today's date would depart from its baseline tomorrow.
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, **how: json.dumps(
        value, **{"ensure_ascii": False} | how
    )
    return jinja.from_string(template)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
