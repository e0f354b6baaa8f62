"""Weighs a text's words by leaving each out, and seeing how far the answer moves.

It works on the tokens that the classifier read. So leaving a word out of a text that was cut does
not let another word in, and the other words keep their tokens.
"""

import codecs
import html
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch

from gptclf.classifiers.base import Classifier
from gptclf.classifiers.tasks import task_of
from gptclf.errors import InputError
from gptclf.inference.engine import Engine, Output
from gptclf.model.batch import Tokens
from gptclf.model.tokenizer import Tokenizer
from gptclf.records.classifier import ClassifierSpec, Tokenized
from gptclf.records.display import without_maths

MAX_WORDS = 64  # each takes a pass, so those of a longer text are weighed as this many phrases

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese
_LETTER = rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0dff])"  # with accents and Indic vowels
_WORD = re.compile(
    rf"\s*\n|[^\S\n]*(?:[{_UNSPACED}]|{_LETTER}+(?:['\u2019]{_LETTER}+)*|[^\w\s]+)|\s+"
)


class Word(NamedTuple):
    text: str  # with the space before it, so that the words join into the text
    weight: float  # how far the label's log odds fall without it


@dataclass(frozen=True)
class Explanation:
    label: str  # the one that is explained
    probability: float  # of that label
    novelty: float | None
    words: list[Word]  # in the text's order
    truncated: bool  # whether the text had more words, which the classifier did not read

    def top(self, count: int = 5) -> list[Word]:
        """Return the words that speak most for the label, the strongest first."""
        ranked = sorted(self.words, key=lambda word: word.weight, reverse=True)
        return [Word(text.strip(), weight) for text, weight in ranked[:count] if weight > 0]

    def as_json(self) -> dict[str, object]:
        return vars(self) | {"words": [word._asdict() for word in self.words]}

    def _repr_html_(self) -> str:
        """For notebooks: blue speaks for the label, and orange against it."""
        largest = max(1, *(abs(word.weight) for word in self.words))
        marked = "".join(
            f'<span title="{weight:+.2f}" style="background: rgb('
            f'{"0 114 255" if weight > 0 else "255 128 0"} / {abs(weight) / largest / 2:.0%})">'
            f"{html.escape(text)}</span>"
            for text, weight in self.words
        )
        title = f"<b>{html.escape(self.label)}</b> ({self.probability})"
        return without_maths(f'{title}<p style="white-space: pre-wrap">{marked}</p>')


class Ablation:
    """Classify its `texts`, of which there are at most MAX_WORDS + 1, and then call `explain`."""

    def __init__(
        self, tokenizer: Tokenizer, spec: ClassifierSpec, text: Tokenized, label: str | None = None
    ) -> None:
        """`label` is the one to explain, by default the likeliest."""
        if label is not None and label not in spec.labels:
            raise InputError(f"the classifier has no label {label[:100]!r}")
        self._task, self._label, self._truncated = task_of(spec), label, text.truncated
        question = spec.encoding.question
        first, *own = text.tokens[: len(text.tokens) - len(question)]
        spelled = _spelled(tokenizer, own)
        spans = _spans(spelled)
        self._words = ["".join(spelled[start:stop]) for start, stop in spans]
        if not any(word.strip() for word in self._words):
            raise InputError("the text is empty")
        self._words[0] = self._words[0].removeprefix(spec.encoding.prefix)
        self.texts: list[Tokens] = [text.tokens]
        for word, (start, stop) in zip(self._words, spans, strict=True):
            if word.strip():  # a line break stays, since it may part two fields
                others = own[:start] + own[stop:] or [tokenizer.newline]  # a pass needs a token
                self.texts.append([first, *others, *question])

    def explain(self, outputs: Sequence[Output]) -> Explanation:
        """The weights ignore damping, which would flatten them all in a novel text."""
        task, whole = self._task, outputs[0]
        at = (
            int(whole.own_logits.argmax())
            if self._label is None
            else task.labels.index(self._label)
        )
        logits = [output.own_logits for output in outputs]
        with_all, *without = task.log_odds(torch.stack(logits), at).tolist()
        weights = (round(with_all - odds, 4) for odds in without)
        return Explanation(
            label=task.labels[at],
            probability=round(float(task.activate(whole.logits)[at]), 4),
            novelty=whole.novelty,
            words=[Word(word, next(weights) if word.strip() else 0.0) for word in self._words],
            truncated=self._truncated,
        )


def explain(
    engine: Engine, classifier: Classifier, text: str, label: str | None = None
) -> Explanation:
    """Weigh the text's words for this label, or else for the likeliest."""
    encoded = engine.encode(classifier, text)
    ablation = Ablation(engine.base.tokenizer, classifier.spec, encoded, label)
    return ablation.explain(engine.bulk_outputs(classifier, ablation.texts))


def _spelled(tokenizer: Tokenizer, tokens: Tokens) -> list[str]:
    """Return each token's text. A character of several tokens belongs to the last of them."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    return [decoder.decode(tokenizer.bytes_of(token)) for token in tokens]


def _spans(spelled: Sequence[str]) -> list[tuple[int, int]]:
    """Return the range of tokens of each word, or of each phrase if there are too many words."""
    word_ends = {match.end() for match in _WORD.finditer("".join(spelled))}
    stops, length = [], 0
    for at, text in enumerate(spelled[:-1], 1):
        length += len(text)
        if text and length in word_ends:
            stops.append(at)
    step = math.ceil((len(stops) + 1) / MAX_WORDS)
    return list(pairwise([0, *stops[step - 1 :: step], len(spelled)]))
