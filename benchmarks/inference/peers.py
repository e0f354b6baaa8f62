"""What every peer does around its network: tokenize, sort, pad, and apply the head."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

Array = NDArray[Any]
TRIAL_SECONDS = 0.4


class Batch(NamedTuple):
    ids: Array  # [texts, longest]
    last: Array  # [texts], the place of each text's last token


class Runtime(ABC):
    streams = 1  # batches that it runs at once

    def variants(self, bulk: bool) -> list[dict[str, str]]:
        """Settings that are worth a trial."""
        return [{}]

    def choose(self, variant: dict[str, str]) -> None:
        assert not variant

    @abstractmethod
    def run(self, batches: Sequence[Batch]) -> list[Array]:
        """Each batch's features, [texts, width]."""


@dataclass(frozen=True)
class Head:
    labels: list[str]
    weight: Array  # [classes, width]
    bias: Array

    def choose(self, features: Array) -> list[str]:
        # Not `@`: BLAS would start threads that go on spinning beside the peer's own.
        logits = np.einsum("tw,cw->tc", features, self.weight) + self.bias
        return [self.labels[at] for at in logits.argmax(1)]


class Peer:
    def __init__(self, runtime: Runtime, tokenizer: Tokenizer, budgets: Sequence[int]) -> None:
        """`budgets` are the sizes of batch to try, in tokens, which suits any length of text."""
        self.runtime = runtime
        self.tokenizer = tokenizer
        self.budgets = budgets
        self.budget = budgets[len(budgets) // 2]

    def features(self, texts: Sequence[str]) -> Array:
        tokens = encode(self.tokenizer, texts)
        groups = _sorted_groups(tokens, self.budget)
        found = self.runtime.run([_padded([tokens[at] for at in group]) for group in groups])
        return np.concatenate(found)[np.argsort(np.concatenate(groups))]

    def tune(self, texts: Sequence[str], bulk: bool) -> str:
        """Takes the fastest settings for a call with these texts, or for each alone."""
        tokens = encode(self.tokenizer, texts)
        variants = self.runtime.variants(bulk)
        if len(variants) > 1:
            budget = self.budget if bulk else 1
            variants.sort(key=lambda variant: self._cost(tokens, variant, budget))
        self.runtime.choose(best := variants[0])
        said = [f"{key}={value}" for key, value in best.items()]
        if bulk:
            self.budget = min(self.budgets, key=lambda budget: self._cost(tokens, best, budget))
            said += [
                f"batches of {self.budget} tokens, {_padding(tokens, self.budget):.0%} padding"
            ]
        return ", ".join(said)

    def _cost(self, tokens: Sequence[list[int]], variant: dict[str, str], budget: int) -> float:
        """Seconds for each text.

        A short sample of all lengths would pad large batches far more than the real call does. So
        the trial is on texts of the median length, and is charged the real call's padding.
        """
        self.runtime.choose(variant)
        median = sorted(tokens, key=len)[len(tokens) // 2]
        rows = min(max(budget // len(median), 1), len(tokens))
        batches = [_padded([median] * rows)] * self.runtime.streams
        times: list[float] = []
        while len(times) < 2 or sum(times) < TRIAL_SECONDS:  # the first compiles kernels
            started = time.perf_counter()
            self.runtime.run(batches)
            times.append(time.perf_counter() - started)
        return min(times) / (rows * len(batches)) / (1 - _padding(tokens, budget))


def load_tokenizer(folder: Path, most: int) -> Tokenizer:
    """`most` leaves out a start token, as gptclf's limit does."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(most + tokenizer.num_special_tokens_to_add(False))
    return tokenizer


def encode(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    if len(texts) == 1:  # without waking the tokenizer's threads
        return [tokenizer.encode(texts[0]).ids]
    return [one.ids for one in tokenizer.encode_batch_fast(list(texts))]


def _sorted_groups(tokens: Sequence[list[int]], budget: int) -> list[list[int]]:
    groups: list[list[int]] = []
    for at in sorted(range(len(tokens)), key=lambda at: len(tokens[at])):
        if not groups or (len(groups[-1]) + 1) * len(tokens[at]) > budget:
            groups.append([])
        groups[-1].append(at)
    return groups


def _padding(tokens: Sequence[list[int]], budget: int) -> float:
    padded = sum(len(group) * len(tokens[group[-1]]) for group in _sorted_groups(tokens, budget))
    return 1 - sum(map(len, tokens)) / padded


def _padded(texts: Sequence[list[int]]) -> Batch:
    """With its own last token: int8 that scales a whole batch at once then meets no odd value."""
    longest = max(map(len, texts))
    ids = [text + text[-1:] * (longest - len(text)) for text in texts]
    return Batch(np.array(ids, np.int64), np.array([len(text) - 1 for text in texts], np.int64))
