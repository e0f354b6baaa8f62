"""Constrained decoding by llguidance, which says at each step what tokens a grammar allows."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, proxy

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from gptclf.errors import InputError
from gptclf.model.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 2**17
# llguidance compiles by recursion, and a long enough chain of references overflows its stack,
# which ends the process. No chain is longer than the depths of a schema's references added up.
MAX_REFERENCE_DEPTH = 1000
MAX_KEYS = 3000  # its time to compile grows with the square of the number of properties
MAX_PATTERNS = 16  # and it doubles with each pattern that one string must match

# Enough for a line break and an indent, and so little that a reply cannot get lost in it.
_JSON_OPTIONS = {"whitespace_pattern": r"(\n[ \t]{0,24}| )"}
_LIMITS = LLParserLimits(verbose_errors=False)  # the verbose ones quote the reply
_VOCABULARIES: WeakKeyDictionary[object, LLTokenizer] = WeakKeyDictionary()  # by encoder


@dataclass
class Grammar:
    """How far one reply has come in a grammar."""

    # One for each alternative that is still open. In one matcher, two that start alike would share
    # a lexer, which commits to one of them too early.
    _matchers: list[LLMatcher]

    @classmethod
    def compile(cls, tokenizer: Tokenizer, source: str) -> Grammar:
        """Compile a grammar in llguidance's dialect of Lark. This can take a second."""
        if len(source) > MAX_GRAMMAR_CHARACTERS:
            raise InputError(f"the schemas take over {MAX_GRAMMAR_CHARACTERS:,} characters")
        grammar = cls([LLMatcher(_vocabulary(tokenizer), source, log_level=0, limits=_LIMITS)])
        grammar.allowed()  # some faults show only now
        return grammar

    def __or__(self, other: Grammar) -> Grammar:
        return Grammar(self._matchers + other._matchers)

    def copy(self) -> Grammar:
        return Grammar([matcher.deep_copy() for matcher in self._matchers])

    def allowed(self) -> NDArray[np.bool_]:
        """Return whether each token may come next. Those that end a reply may once it is whole."""
        masks = [np.frombuffer(one.compute_logit_bias(), np.uint8) for one in self._matchers]
        if error := next((one.get_error() for one in self._matchers if one.is_error()), None):
            # What follows the cause is the grammar's source, with line numbers.
            cause = re.split(r"\n +\d+ \||\n<non-verbose", error)[0]
            cause = " ".join(re.sub(r"^at \d+\(\d+\): ", "", cause).split())
            raise InputError(f"the schema cannot be enforced: {cause[:300]}")
        return np.asarray(np.any(masks, axis=0))

    def advance(self, token: int) -> None:
        """If no alternative takes the token, `allowed` will say why."""
        self._matchers = [
            one for one in self._matchers if one.consume_token(token)
        ] or self._matchers


def json_grammar(schema: Mapping[str, Any]) -> str:
    """A model that continues a text, or whose tokenizer is SentencePiece, starts with a space."""
    return f'start: " "? value\nvalue: {json_rule(schema)}'


def json_rule(schema: Mapping[str, Any]) -> str:
    """Return the body of a rule that matches the JSON values which follow the schema."""
    objects = list(_objects_in(schema))
    if sum(len(one) for one, _ in objects) > MAX_KEYS:
        raise InputError(f"a schema has at most {MAX_KEYS:,} keys")
    if len({pattern for one, _ in objects for pattern in _patterns_of(one)}) > MAX_PATTERNS:
        raise InputError(f"a schema has at most {MAX_PATTERNS} different patterns and formats")
    if sum(depth for one, depth in objects if "$ref" in one) > MAX_REFERENCE_DEPTH:
        raise InputError("the schema has too many $ref, or they lie too deep")
    # This replaces any options in the schema itself, which could turn its keywords off.
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_OPTIONS})}"


def literal(text: str) -> str:
    return json.dumps(text)


def marker(tokenizer: Tokenizer, spelling: str) -> str:
    """Match a template's marker, which may be a special token. No literal matches one of those."""
    special = tokenizer.special
    return f"<[{special[spelling]}]>" if spelling in special else literal(spelling)


def _vocabulary(tokenizer: Tokenizer) -> LLTokenizer:
    if tokenizer.encoder not in _VOCABULARIES:
        wrapped = TokenizerWrapper(_Vocabulary(tokenizer))
        _VOCABULARIES[tokenizer.encoder] = LLTokenizer(wrapped, eos_token=tokenizer.ends)
    return _VOCABULARIES[tokenizer.encoder]


class _Vocabulary:
    """A tokenizer in the shape that llguidance takes.

    Given a tokenizer.json, it would turn a schema's "</s>" into the special token, and would take
    plain tokens such as Gemma's "<b>" for special ones.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokens = [tokenizer.bytes_of(token) for token in range(tokenizer.size)]
        self.special_token_ids = [t for t in tokenizer.special.values() if t < tokenizer.size]
        self.eos_token_id, self.bos_token_id = tokenizer.ends[0], None
        self._encoder = proxy(tokenizer.encoder)  # or `_VOCABULARIES` would keep it for ever

    def __call__(self, text: bytes) -> list[int]:
        tokens: list[int] = self._encoder.encode(text.decode(), "text")
        return tokens


def _patterns_of(schema: Mapping[str, Any]) -> list[str]:
    of_keys = schema.get("patternProperties")
    found = [schema.get("pattern"), schema.get("format")]
    found += of_keys if isinstance(of_keys, dict) else []
    return [one for one in found if isinstance(one, str)]


def _objects_in(schema: Mapping[str, Any]) -> Iterator[tuple[Mapping[str, Any], int]]:
    """Yield each JSON object with its depth."""
    waiting: list[tuple[object, int]] = [(schema, 1)]
    while waiting:
        value, depth = waiting.pop()
        if isinstance(value, dict):
            yield value, depth
            value = list(value.values())
        if isinstance(value, list):
            waiting += [(item, depth + 1) for item in value]
