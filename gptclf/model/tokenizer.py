"""A base's tokenizer: its BPE, its special tokens and its chat template."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gptclf.errors import InputError
from gptclf.hashing import hash_json
from gptclf.model.bpe import Gpt2Bpe, OtherBpe, is_gpt2s, merges_of
from gptclf.model.chat import Message, encode_chat

END_OF_TEXT = "<|endoftext|>"
OPTIONAL_FILES = ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"]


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

    def encode_start(self, text: str, most: int) -> tuple[list[int], bool]:
        """A text's first tokens, and whether it has more. The work does not grow with the text."""
        tokens = self.encode(text[: (most + 1) * self.longest_token])
        return tokens[:most], len(tokens) > most

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        assert self.chat_template
        return encode_chat(self.chat_template, messages, self.named, self.special, self.encode)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of the tokens. Special tokens have none."""
        return self.bpe.decode(tokens)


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
        return Gpt2Bpe(vocabulary, merges_of(lines)), vocabulary, special
    content = json.loads(files["tokenizer.json"])
    model, added = content["model"], content.get("added_tokens", [])
    decoder = (content.get("decoder") or {}).get("type")
    if model.get("type", "BPE") != "BPE" or decoder != "ByteLevel":
        raise ValueError("only byte-level BPE is supported, which SentencePiece is not")
    special = {token["content"]: token["id"] for token in added if token["special"]}
    vocabulary = model["vocab"] | {token["content"]: token["id"] for token in added}
    if is_gpt2s(content):
        return Gpt2Bpe(vocabulary, merges_of(model["merges"])), vocabulary, special
    return OtherBpe(files["tokenizer.json"], content), vocabulary, special
