"""One base, any number of classifiers. The gate tests this engine and the server runs it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor

from gptclf.choices import Precision
from gptclf.model.checkpoint import Base
from gptclf.model.classifier import Classifier
from gptclf.model.device import DTYPES, fastest_precision
from gptclf.model.encoding import Encoded
from gptclf.model.freeze import freeze
from gptclf.model.frozen import frozen_pass
from gptclf.model.generation import Generation, step
from gptclf.model.gpt import GPT
from gptclf.model.packing import ROWS_PER_SHARED_PASS, TOKENS_PER_PASS, Tokens, passes
from gptclf.model.shared import Ask, Factors, shared_pass, stack_adapters
from gptclf.model.streams import in_streams
from gptclf.model.untouched import Linear, Readout
from gptclf.progress import SILENT, Reporter


class Engine:
    """A classifier is an argument of `logits`, so generation has no way to meet one."""

    def __init__(
        self, base: Base, device: torch.device, precision: torch.dtype | None = None
    ) -> None:
        """`precision` is for classification. Generation is always fp32."""
        self.base = base
        self.device = device
        self.precision = precision or fastest_precision(device)
        self._stacked: tuple[list[ref[Readout]], list[Factors]] = [], []  # for the last pass
        self._first: Engine | None = None
        self._others: WeakValueDictionary[Precision, Engine] = WeakValueDictionary()

    def at(self, precision: Precision) -> "Engine":
        """One for the same base that classifies in that precision. Its users share its trunk."""
        if DTYPES[precision] == self.precision:
            return self
        if (other := self._others.get(precision)) is None:
            other = self._others[precision] = Engine(self.base, self.device, DTYPES[precision])
            other._first = self
        return other

    @cached_property
    def generator(self) -> GPT:
        if self._first:
            return self._first.generator
        return freeze(self.base.model, self.device, torch.float32, generates=True)

    @cached_property
    def trunk(self) -> GPT:
        if self.precision == torch.float32:
            return self.generator
        return freeze(self.base.model, self.device, self.precision, generates=False)

    def step(
        self,
        running: Sequence[Generation],
        most: int | None = None,
        pause: Callable[[], None] = lambda: None,
    ) -> None:
        step(self.generator, running, most, pause)

    def encode(self, classifier: Classifier, text: str) -> Encoded:
        return classifier.spec.encoding.encode(self.base.tokenizer, text)

    @torch.inference_mode()
    def logits(self, asks: Sequence[tuple[Classifier, Tokens]]) -> list[Tensor]:
        """For one batch, on the CPU. All its `readout` and `linear` heads share one pass."""
        shared: dict[int, Ask] = {}
        apart: dict[Classifier, list[int]] = defaultdict(list)
        for at, (classifier, tokens) in enumerate(asks):
            assert not classifier.training
            if isinstance(classifier, Readout | Linear):
                shared[at] = classifier, tokens
            else:
                apart[classifier].append(at)
        found = dict(zip(shared, self._share(list(shared.values())), strict=True))
        for classifier, places in apart.items():
            frozen = frozen_pass(self.trunk, [asks[at][1] for at in places], classifier.needs)
            found |= zip(places, classifier(self.trunk, frozen).cpu(), strict=True)
        return [found[at] for at in range(len(asks))]

    def classify(
        self, classifier: Classifier, texts: Sequence[Tokens], reporter: Reporter = SILENT
    ) -> Tensor:
        """Probabilities [texts, classes], for any number of texts."""
        logits = torch.empty(len(texts), len(classifier.spec.labels))
        sizes = (
            ROWS_PER_SHARED_PASS if isinstance(classifier, Readout | Linear) else TOKENS_PER_PASS
        )
        done, groups = 0, list(passes(texts, sizes[self.device.type]))

        def work(group: list[int]) -> Tensor:
            return torch.stack(self.logits([(classifier, texts[at]) for at in group]))

        self.trunk  # noqa: B018 (made once, with every core)
        for group, found in zip(groups, in_streams(work, groups, self.device), strict=True):
            logits[group] = found
            done += len(group)
            reporter.progress("Classifying", done, len(texts))
        return classifier.activate(logits)

    def _share(self, asks: Sequence[Ask]) -> list[Tensor]:
        if not asks:
            return []
        readouts = sorted({head for head, _ in asks if isinstance(head, Readout)}, key=id)
        held, factors = self._stacked
        if readouts and [head() for head in held] != readouts:
            factors = stack_adapters(readouts, self.trunk.delicate)
            self._stacked = list(map(ref, readouts)), factors
        return shared_pass(self.trunk, asks, readouts, factors)
