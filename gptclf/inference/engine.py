"""One base, any number of classifiers. The gate tests this engine and the server runs it."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from gptclf.model.checkpoint import Base
from gptclf.model.classifier import Classifier
from gptclf.model.device import fastest_precision
from gptclf.model.encoding import Encoded
from gptclf.model.freeze import freeze
from gptclf.model.frozen import frozen_pass
from gptclf.model.generation import Generation, step
from gptclf.model.gpt import GPT
from gptclf.model.packing import TOKENS_PER_PASS, Tokens, passes
from gptclf.progress import SILENT, Reporter


class Engine:
    """A classifier is an argument of `classify`, so generation has no way to meet one."""

    def __init__(
        self, base: Base, device: torch.device, precision: torch.dtype | None = None
    ) -> None:
        """`precision` is for classification. Generation is always fp32."""
        self.base = base
        self.device = device
        self.precision = precision or fastest_precision(device)

    @cached_property
    def generator(self) -> GPT:
        return freeze(self.base.model, self.device, torch.float32, generates=True)

    @cached_property
    def trunk(self) -> GPT:
        if self.precision == torch.float32:
            return self.generator
        return freeze(self.base.model, self.device, self.precision, generates=False)

    def step(self, running: Sequence[Generation]) -> None:
        step(self.generator, running)

    def encode(self, classifier: Classifier, text: str) -> Encoded:
        return classifier.spec.encoding.encode(self.base.tokenizer, text)

    @torch.inference_mode()
    def classify(
        self, classifier: Classifier, texts: Sequence[Tokens], reporter: Reporter = SILENT
    ) -> Tensor:
        """Probabilities [texts, classes], on the CPU."""
        assert not classifier.training
        probs = torch.empty(len(texts), len(classifier.spec.labels))
        done = 0
        for group in passes(texts, TOKENS_PER_PASS[self.device.type]):
            frozen = frozen_pass(self.trunk, [texts[i] for i in group], classifier.needs)
            probs[group] = classifier.probabilities(self.trunk, frozen).cpu()
            done += len(group)
            reporter.progress("Classifying", done, len(texts))
        return probs
