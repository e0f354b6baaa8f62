"""One base, any number of classifiers. The gate tests this engine and the server runs it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import cast
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from gptclf.choices import Precision
from gptclf.model.checkpoint import Base
from gptclf.model.classifier import Classifier
from gptclf.model.decoding import Decoder
from gptclf.model.device import DTYPES, fastest_precision, reuse_free_memory, tuned
from gptclf.model.encoding import Encoded
from gptclf.model.exits import Pending, answer
from gptclf.model.freeze import freeze
from gptclf.model.frozen import EMBEDDINGS, frozen_pass
from gptclf.model.generation import Generation, step
from gptclf.model.gpt import GPT
from gptclf.model.packing import ROWS_PER_BULK_PASS, TOKENS_PER_PASS, Tokens, passes
from gptclf.model.shared import SharedPass
from gptclf.model.streams import in_streams
from gptclf.model.untouched import Readout, Untouched
from gptclf.progress import SILENT, Reporter

Ask = tuple[Classifier, Tokens]
Text = Pending[Classifier]

_MOST_KEPT_STACKED = 16  # heads


class Engine:
    """A classifier is an argument of `logits`, so generation has no way to meet one."""

    def __init__(
        self, base: Base, device: torch.device, precision: torch.dtype | None = None
    ) -> None:
        """`precision` is for classification. Generation is always fp32."""
        reuse_free_memory()
        self.base = base
        self.device = device
        self.precision = precision or fastest_precision(device)
        self._own_passes: WeakKeyDictionary[Readout, SharedPass] = WeakKeyDictionary()
        self._joint_pass: SharedPass | None = None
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
        if tuned(self.device) and self._decoder.step(running):
            pause()
        else:
            step(self.generator, running, most, pause)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.generator)

    def encode(self, classifier: Classifier, text: str) -> Encoded:
        return classifier.spec.encoding.encode(self.base.tokenizer, text)

    @torch.inference_mode()
    def logits(self, asks: Sequence[Ask], *, whole: bool = False) -> list[Tensor]:
        """For one batch, on the CPU. All its `readout` and `linear` heads share one pass.

        If `whole`, no text takes an early exit.
        """
        texts = [Pending(*ask) for ask in asks]
        self._through_blocks(texts if whole else self._past_first_exits(texts), whole)
        return _logits_of(texts)

    def classify(
        self, classifier: Classifier, texts: Sequence[Tokens], reporter: Reporter = SILENT
    ) -> Tensor:
        """Probabilities [texts, classes], for any number of texts."""
        if not texts:
            return torch.empty(0, len(classifier.spec.labels))
        every = [Pending(classifier, text) for text in texts]
        left = self._past_first_exits(every)
        sizes = ROWS_PER_BULK_PASS if isinstance(classifier, Untouched) else TOKENS_PER_PASS
        groups = _in_passes(left, sizes[self.device.type])
        self.trunk  # noqa: B018 (made once, with every core)
        done = len(every) - len(left)
        for count in in_streams(self._through_blocks, groups, self.device):
            reporter.progress("Classifying", done := done + count, len(texts))
        return classifier.activate(torch.stack(_logits_of(every)))

    @torch.inference_mode()
    def _past_first_exits(self, texts: Sequence[Text]) -> list[Text]:
        """Those that their embeddings alone do not settle."""
        for head, own in _by_head(texts).items():
            if isinstance(head, Untouched) and "0" in head.exits:
                for group in _in_passes(own, TOKENS_PER_PASS[self.device.type]):
                    frozen = frozen_pass(self.trunk, [text.tokens for text in group], EMBEDDINGS)
                    answer(group, *head.exits["0"](frozen.pooled))
        return [text for text in texts if text.open]

    @torch.inference_mode()
    def _through_blocks(self, texts: Sequence[Text], whole: bool = False) -> int:
        """Gives their number."""
        by_head, shared = _by_head(texts), []
        for head, own in by_head.items():
            assert not head.training
            if isinstance(head, Untouched):
                shared += cast(list[Pending[Untouched]], own)
            else:
                frozen = frozen_pass(self.trunk, [text.tokens for text in own], head.needs)
                answer(own, head(self.trunk, frozen))
        if shared:
            self._pass_for({head for head in by_head if isinstance(head, Readout)})(shared, whole)
        return len(texts)

    def _pass_for(self, heads: set[Readout]) -> SharedPass:
        """Several heads' adapters are copied into a stack, so the last stack is kept and reused."""
        if len(heads) == 1:
            (head,) = heads
            if head not in self._own_passes:
                self._own_passes[head] = SharedPass(self.trunk, [head])
            return self._own_passes[head]
        joint = self._joint_pass
        held = set(joint.places) if joint else set()
        if joint is None or not heads <= held:
            wanted = heads | held if len(heads | held) <= _MOST_KEPT_STACKED else heads
            joint = self._joint_pass = SharedPass(self.trunk, list(wanted))
        return joint


def _by_head(texts: Sequence[Text]) -> dict[Classifier, list[Text]]:
    found = defaultdict(list)
    for text in texts:
        found[text.head].append(text)
    return found


def _in_passes(texts: Sequence[Text], most: int) -> list[list[Text]]:
    return [[texts[at] for at in group] for group in passes([t.tokens for t in texts], most)]


def _logits_of(texts: Sequence[Text]) -> list[Tensor]:
    return cast(list[Tensor], [text.logits for text in texts])
