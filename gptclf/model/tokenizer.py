"""A base's tokenizer: its encoder, its special tokens and its chat template."""

import json
import re
import shlex
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import islice
from math import ceil, inf
from pathlib import Path
from typing import Any

from gptclf.errors import InputError
from gptclf.model.chat import TRANSCRIPT_STOPS as TRANSCRIPT_STOPS
from gptclf.model.chat import ChatTemplate, Markers, Tool
from gptclf.model.chat import Message as Message
from gptclf.model.chat import as_transcript as as_transcript
from gptclf.model.encoders import After, Gpt2Bpe, LibraryEncoder, is_gpt2s
from gptclf.records import hash_json

END_OF_TEXT = "<|endoftext|>"
OPTIONAL_FILES = ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"]
# A store keeps a base's files in one folder, so its copy of the last one has no subfolder.
OPTIONAL_FILES += [
    "chat_template.json",
    "tool_use.jinja",
    "additional_chat_templates/tool_use.jinja",
]

# Gemma's and Phi-3's, which the configs of some of their checkpoints leave out.
_TURN_ENDS = ["<end_of_turn>", "<|end|>"]
_WHITESPACE = "".join(
    c for c in map(chr, range(0x3001)) if c.isspace() and c not in "\x1c\x1d\x1e\x1f"
)
# A rough guess at a token: a word, a run of punctuation or spaces, or any other character.
_STRETCH = re.compile(r" ?(?:[A-Za-z]{1,32}|[!-/:-@\[-`{-~]{1,32})|\s{1,32}|.")
_SPARE_TOKENS = 32  # a cut changes only the last few tokens before it


@dataclass(frozen=True)
class Tokenizer:
    """Users' text is always plain text: nothing typed can become a special token."""

    encoder: Gpt2Bpe | LibraryEncoder
    size: int
    longest_token: int  # no token has more bytes
    special: dict[str, int]
    strips_before: frozenset[str]  # the special tokens that swallow the whitespace before them
    strips_after: frozenset[str]
    named: dict[str, str]  # bos_token, eos_token, pad_token and so on
    start: int  # what comes before a document
    opening: list[int]  # what the checkpoint itself puts before a prompt
    ends: list[int]  # any of these ends a reply
    chat_template: str | None
    tool_template: str | None  # it takes the other's place in a chat that has tools

    @property
    def hash(self) -> str:
        chat: list[object] = [self.chat_template, self.named, self.special, self.tool_template]
        if self.encoder.byte_level:  # stores hold hashes of these that cover just this much
            named = {k: v for k, v in self.named.items() if k in ("bos_token", "eos_token")}
            chat = [self.chat_template, named, self.special]
        marks = [self.start, self.opening, self.ends]
        return hash_json([self.encoder.hash, *marks, chat if self.chat_template else None])

    @property
    def newline(self) -> int:
        """The token of a line break, or the start token if the tokenizer drops line breaks."""
        return (self.encode("\n", "text") or [self.start])[0]

    @property
    def renders_tools(self) -> bool:
        """Whether the chat template shows the model the tools that it is given."""
        return bool(self.chat_template) and self._chat_with_tools.renders_tools

    def encode(self, text: str, after: After = "nothing") -> list[int]:
        return self.encoder.encode(text, after)

    def encode_start(
        self, text: str, limit: int, normalize: Callable[[str], str] = str, after: After = "nothing"
    ) -> tuple[list[int], bool]:
        """Return a text's first tokens, and whether it has more.

        Little more of the text is normalized and tokenized than those tokens need.
        """
        stretches = enough = limit + _SPARE_TOKENS
        end = len(text)
        while True:
            end = _end_of_stretches(text, stretches, end)
            tokens = self.encode(normalize(text[:end]), after)
            if end == len(text) or len(tokens) >= enough:
                return tokens[:limit], len(tokens) > limit
            # Both are limits, because the rest of the text may be far denser in tokens.
            growth = min(1.25 * enough / max(len(tokens), 1), 6)
            stretches, end = ceil(stretches * growth), min(ceil(end * growth), len(text))

    def encode_chat(
        self,
        messages: Sequence[Message],
        limit: int = sys.maxsize,
        tools: Sequence[Tool] | None = None,
        now: datetime | None = None,
    ) -> list[int]:
        """Return the tokens after which the assistant replies, or their first `limit`.

        Without `now`, the prompt is the same on every day.
        """
        parts = (self._chat_with_tools if tools else self._chat).render(messages, tools, now)
        tokens: list[int] = []
        markers = parts[1::2]
        for before, text, behind in zip(["", *markers], parts[::2], [*markers, ""], strict=True):
            plain = text.lstrip(_WHITESPACE) if before in self.strips_after else text
            plain = plain.rstrip(_WHITESPACE) if behind in self.strips_before else plain
            after: After = "special" if before else "nothing"
            tokens += self.encode_start(plain, limit - len(tokens), after=after)[0]
            if behind:
                tokens.append(self.special[behind])
            if len(tokens) >= limit:
                break
        return tokens[:limit]

    def decode(
        self, tokens: Sequence[int], *, continuing: bool = False, special: bool = False
    ) -> str:
        """Return the tokens' text, which spells the special ones only with `special`.

        SentencePiece drops the space that starts a text, but not if it is `continuing` another.
        """
        kept = tokens if special else [token for token in tokens if token not in self._spellings]
        return self.encoder.decode(kept, continuing)

    def bytes_of(self, token: int) -> bytes:
        """Return the token's bytes in the middle of a text, or a special token's spelling."""
        if token in self._spellings:
            return self._spellings[token].encode()
        return self.encoder.bytes_of(token)

    def to_json(self, after: After = "nothing") -> str:
        """Return a tokenizer.json that encodes as `encode` does."""
        return self.encoder.to_json(after)

    @cached_property
    def _spellings(self) -> dict[int, str]:
        return {token: spelling for spelling, token in self.special.items()}

    @cached_property
    def _chat(self) -> ChatTemplate:
        assert self.chat_template
        return ChatTemplate(self.chat_template, self.named, Markers(list(self.special)))

    @cached_property
    def _chat_with_tools(self) -> ChatTemplate:
        return ChatTemplate(self.tool_template or self._chat.source, self.named, self._chat.markers)


def _end_of_stretches(text: str, count: int, limit: int) -> int:
    if limit <= count:
        return limit
    following = next(islice(_STRETCH.finditer(text, 0, limit), count, None), None)
    return following.start() if following else limit


def tokenizer_files(folder: Path) -> list[Path]:
    for names in (["tokenizer.json"], ["vocab.json", "merges.txt"]):
        if all((folder / name).is_file() for name in names):
            return [folder / name for name in names + OPTIONAL_FILES if (folder / name).is_file()]
    if (folder / "tokenizer.model").is_file():
        script = (
            "import sys, transformers; "
            "transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[1])"
        )
        raise InputError(
            f"{folder} has a tokenizer.model but no tokenizer.json. With transformers, "
            "sentencepiece and protobuf installed, this writes it: "
            f"python -c '{script}' {shlex.quote(str(folder))}"
        )
    raise InputError(f"{folder} has no tokenizer.json, and no vocab.json with merges.txt")


def load_tokenizer(folder: Path, base: Path | None = None, ends: Collection[int] = ()) -> Tokenizer:
    """An adapter's folder has no model configs, and takes those of its `base`.

    `ends` count as end tokens beside those that the files name.
    """
    files = {file.name: file for file in [*tokenizer_files(folder), folder / "config.json"]}
    if base and not files["config.json"].is_file():
        configs = [base / "config.json", base / "generation_config.json"]
        files |= {file.name: file for file in configs if file.is_file()}
    try:
        return _build({name: file.read_text("utf-8") for name, file in files.items()}, ends)
    except KeyError as error:
        raise InputError(f"{next(iter(files.values()))} is not usable: no {error}") from None
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{next(iter(files.values()))} is not usable: {error}") from None


def _build(files: dict[str, str], more_ends: Collection[int]) -> Tokenizer:
    config, settings, generation, processor = (
        json.loads(files.get(f"{name}.json", "{}"))
        for name in ("config", "tokenizer_config", "generation_config", "chat_template")
    )
    text_config = config.get("text_config", config)  # of a model that also reads images
    encoder, vocabulary, added = _encoder(files, config.get("model_type"))
    special = {token["content"]: token["id"] for token in added if token["special"]}
    named, templates = _named_tokens(settings), _templates(files, settings)
    template = templates["default"] if templates else None
    ends = {special.get(named.get("eos_token", END_OF_TEXT))}
    for source in (config, text_config, generation):
        found = source.get("eos_token_id")
        ends.update(found if isinstance(found, list) else [found])
    starts = [END_OF_TEXT, named.get("bos_token")]
    if not encoder.byte_level:  # for the others, any of this would change a stored hash
        starts = [named.get("bos_token"), "[CLS]", END_OF_TEXT]
        template = template or processor.get("chat_template")
        turn_ends = [end for end in _TURN_ENDS if end in (template or "")]
        ends.update(special.get(end) for end in [*turn_ends, "[SEP]"])
        # Gemma 3's text models have no embedding for its last token, which marks an image.
        for spelling, token in list(special.items()):
            if token >= text_config.get("vocab_size", inf) and spelling not in (template or ""):
                del special[spelling], vocabulary[spelling]
    ordered = sorted({*more_ends, *(token for token in special.values() if token in ends)})
    if not ordered:
        raise ValueError("no special token ends a text")
    spelled = vocabulary if encoder.byte_level else map(str.encode, vocabulary)
    return Tokenizer(
        encoder=encoder,
        size=max(vocabulary.values()) + 1,
        longest_token=max(map(len, spelled)),
        special=special,
        strips_before=frozenset(token["content"] for token in added if token.get("lstrip")),
        strips_after=frozenset(token["content"] for token in added if token.get("rstrip")),
        named=named,
        start=next((special[start] for start in starts if start in special), ordered[0]),
        opening=encoder.opening(),
        ends=ordered,
        chat_template=template,
        tool_template=templates.get("tool_use") or None,
    )


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the special tokens that a template knows by name."""
    extra = settings.get("extra_special_tokens")
    found = {**settings, **(extra if isinstance(extra, dict) else {})}
    return {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in found.items()
        if key.endswith("_token") and value and isinstance(value, str | dict)
    }


def _templates(files: Mapping[str, str], settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the chat templates by name. Those in files win over those in the settings."""
    if default := files.get("chat_template.jinja"):
        return {"default": default, "tool_use": files.get("tool_use.jinja", "")}
    found = settings.get("chat_template")
    if isinstance(found, list):
        return {entry["name"]: entry["template"] for entry in found}
    return {"default": found} if found else {}


def _encoder(
    files: dict[str, str], model_type: Any
) -> tuple[Gpt2Bpe | LibraryEncoder, dict[str, int], list[dict[str, Any]]]:
    """Return it with its vocabulary, and with its added tokens as tokenizer.json lists them."""
    if "tokenizer.json" not in files:
        if model_type != "gpt2":
            raise ValueError(f"a {model_type} base needs its tokenizer.json")
        vocabulary = json.loads(files["vocab.json"])
        lines = [m for m in files["merges.txt"].splitlines() if m and not m.startswith("#version")]
        end = vocabulary[END_OF_TEXT]
        added = [{"content": END_OF_TEXT, "id": end, "special": True}]
        return Gpt2Bpe(vocabulary, lines, {END_OF_TEXT: end}), vocabulary, added
    content = json.loads(files["tokenizer.json"])
    vocabulary, added = content["model"]["vocab"], content.get("added_tokens", [])
    if isinstance(vocabulary, list):  # a Unigram model lists its pieces with their scores
        vocabulary = {piece: token for token, (piece, _) in enumerate(vocabulary)}
    added_ids = {token["content"]: token["id"] for token in added}
    vocabulary = vocabulary | added_ids
    if is_gpt2s(content):
        return Gpt2Bpe(vocabulary, content["model"]["merges"], added_ids), vocabulary, added
    return LibraryEncoder(files["tokenizer.json"], content), vocabulary, added
