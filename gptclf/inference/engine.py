"""One base, and any number of classifiers. The gate tests this engine, and the server runs it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from gptclf.backends import DTYPES, backend_for
from gptclf.choices import Precision
from gptclf.classifiers.activations import EMBEDDINGS, compute_activations
from gptclf.classifiers.base import Classifier, FrozenBody
from gptclf.classifiers.novelty import damping, evidence, novelties
from gptclf.inference.generation import Generation
from gptclf.inference.multi_head import MultiHeadPass, Query, measure_distances, try_exit
from gptclf.inference.runner import ModelRunner
from gptclf.model.batch import Tokens, in_batches
from gptclf.model.checkpoint import Base
from gptclf.model.config import ModelConfig
from gptclf.model.gpt import GPT
from gptclf.progress import SILENT, Reporter
from gptclf.records.classifier import Tokenized

_MAX_STACKED = 16  # classifiers whose adapters are kept in one stack
# A base with fewer weights may be copied into quicker forms. A larger one is held only once.
MAX_COPIED_SIZE = 500_000_000


class Output(NamedTuple):
    """What a classifier made of one text."""

    logits: Tensor  # [classes], on the CPU
    novelty: float | None  # from 0 to 1, or None if the classifier does not measure it
    undamped: Tensor | None = None  # the logits as they were, if novelty has damped them

    @property
    def own_logits(self) -> Tensor:
        """The classifier's logits, before any damping."""
        return self.logits if self.undamped is None else self.undamped


class Engine:
    """A classifier is only ever an argument, so generation has no way to meet one."""

    def __init__(
        self,
        base: Base,
        device: torch.device,
        dtype: torch.dtype | None = None,
        kv_budget: int | None = None,
    ) -> None:
        """`dtype` is that of classification's matmuls. Generation's arithmetic is always fp32."""
        self.base, self.device, self.kv_budget = base.on(device), device, kv_budget
        self.backend = backend_for(device)
        self.dtype = dtype or DTYPES[self.backend.training_precision]
        self._single_passes: WeakKeyDictionary[FrozenBody, MultiHeadPass] = WeakKeyDictionary()
        self._joint_pass: MultiHeadPass | None = None
        self._parent: Engine | None = None
        self._children: WeakValueDictionary[Precision, Engine] = WeakValueDictionary()

    @property
    def precision(self) -> Precision:
        return next(name for name, dtype in DTYPES.items() if dtype == self.dtype)

    def at(self, precision: Precision) -> Engine:
        """Return an engine for the same base and generator that classifies in this precision."""
        if precision == self.precision:
            return self
        if (child := self._children.get(precision)) is None:
            child = self._children[precision] = Engine(self.base, self.device, DTYPES[precision])
            child._parent = self
        return child

    @cached_property
    def generator(self) -> GPT:
        """The whole base, as it generates."""
        if self._parent:
            return self._parent.generator
        return frozen(self.base.model, torch.float32)

    @cached_property
    def backbone(self) -> GPT:
        """The base's body, as it classifies."""
        if self.dtype == torch.float32:
            return self.generator
        return frozen(self.base.model, self.dtype, with_head=False)

    @cached_property
    def runner(self) -> ModelRunner:
        return self._parent.runner if self._parent else ModelRunner(self.generator, self.kv_budget)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have."""
        return self.runner.context

    def step(self, running: Sequence[Generation], *options: Any) -> bool:
        """See `ModelRunner.step`."""
        return self.runner.step(running, *options)

    def encode(self, classifier: Classifier, text: str) -> Tokenized:
        return classifier.spec.encoding.encode(self.base.tokenizer, text)

    def outputs(self, texts: Sequence[tuple[Classifier, Tokens]]) -> list[Output]:
        """Classify one batch, in which each text has its own classifier. The server calls this."""
        queries = [Query(classifier, tokens) for classifier, tokens in texts]
        self._answer(queries)
        return _outputs_of(queries)

    def logits(self, texts: Sequence[tuple[Classifier, Tokens]]) -> list[Tensor]:
        return [output.logits for output in self.outputs(texts)]

    def trace(self, classifier: Classifier, texts: Sequence[Tokens]) -> list[Query[Classifier]]:
        """Send one batch through every block and every exit, without letting a text leave."""
        queries = [Query(classifier, tokens, may_exit=False) for tokens in texts]
        self._answer(queries)
        return queries

    def classify(
        self, classifier: Classifier, texts: Sequence[Tokens], reporter: Reporter = SILENT
    ) -> Tensor:
        """Return the probabilities [texts, classes] for any number of texts, on the CPU."""
        return probabilities(classifier, self.bulk_outputs(classifier, texts, reporter))

    def bulk_outputs(
        self, classifier: Classifier, texts: Sequence[Tokens], reporter: Reporter = SILENT
    ) -> list[Output]:
        """Classify any number of texts, in batches."""
        if not texts:
            return []
        queries = [Query(classifier, tokens) for tokens in texts]
        size = self.backend.tokens_per_bulk_batch
        if classifier.method.tunes_body:
            size = self.backend.tokens_per_batch
        self.backbone  # noqa: B018 (it is made now, while every core is free for that)
        with self.backend.full_precision():
            unanswered = self._past_first_exits(queries)
            batches, done = _batched(unanswered, size), len(queries) - len(unanswered)
            for batch, _ in zip(batches, self.backend.map(self._run_blocks, batches), strict=True):
                done += len(batch)
                reporter.progress("Classifying", done, len(texts))
        return _outputs_of(queries)

    def _answer(self, queries: Sequence[Query[Any]]) -> None:
        with self.backend.full_precision():
            self._run_blocks(self._past_first_exits(queries))

    @torch.inference_mode()
    def _past_first_exits(self, queries: Sequence[Query[Any]]) -> list[Query[Any]]:
        """Return those that their embeddings alone do not answer.

        A tuned body has no exits, but its embeddings are the only frozen features for novelty.
        """
        for classifier, own in grouped(queries, lambda query: query.classifier).items():
            has_exit = "0" in classifier.exits
            if has_exit or (classifier.method.tunes_body and classifier.spec.novelty):
                for batch in _batched(own, self.backend.tokens_per_batch):
                    texts = [query.tokens for query in batch]
                    means = compute_activations(self.backbone, texts, EMBEDDINGS).pooled
                    measure_distances(batch, {("mean", 0): means})
                    if has_exit:
                        try_exit(batch, 0, {("mean", 0): means})
        return [query for query in queries if query.remaining]

    @torch.inference_mode()
    def _run_blocks(self, queries: Sequence[Query[Any]]) -> None:
        """Each classifier that tuned the body takes a pass of its own. The others share one."""
        sharing: list[Query[FrozenBody]] = []
        for classifier, own in grouped(queries, lambda query: query.classifier).items():
            assert not classifier.training
            if classifier.method.tunes_body:
                texts = [query.tokens for query in own]
                activations = compute_activations(self.backbone, texts, classifier.needs)
                for query, row in zip(
                    own, classifier(self.backbone, activations).cpu(), strict=True
                ):
                    query.blend_in(row)
            else:
                sharing += own
        if sharing:
            readouts = {q.classifier for q in sharing if q.classifier.token is not None}
            self._pass_for(readouts)(sharing)

    def _pass_for(self, readouts: set[FrozenBody]) -> MultiHeadPass:
        """Several classifiers' adapters are copied into a stack, so the last stack is reused."""
        if len(readouts) == 1:
            (readout,) = readouts
            if readout not in self._single_passes:
                self._single_passes[readout] = MultiHeadPass(self.backbone, self.dtype, [readout])
            return self._single_passes[readout]
        joint = self._joint_pass
        stacked = set(joint.places) if joint else set()
        if joint is None or not readouts <= stacked:
            wanted = readouts | stacked if len(readouts | stacked) <= _MAX_STACKED else readouts
            joint = self._joint_pass = MultiHeadPass(self.backbone, self.dtype, list(wanted))
        return joint


def probabilities(
    classifier: Classifier, outputs: Sequence[Output], *, damped: bool = True
) -> Tensor:
    if not outputs:
        return torch.empty(0, len(classifier.spec.labels))
    logits = [output.logits if damped else output.own_logits for output in outputs]
    return classifier.task.activate(torch.stack(logits))


def may_copy(config: ModelConfig) -> bool:
    return config.size <= MAX_COPIED_SIZE


def frozen(model: GPT, dtype: torch.dtype, *, with_head: bool = True) -> GPT:
    """Return a model on the same tensors, whose matmuls are in `dtype` and cannot be trained."""
    view = model.with_weights({})
    if not with_head:
        del view.out_head
    backend_for(model.device).freeze(view, dtype, may_copy=may_copy(model.config))
    return view


def grouped[Item, Key](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _outputs_of(queries: Sequence[Query[Any]]) -> list[Output]:
    outputs: dict[Query[Any], Output] = {}
    for classifier, own in grouped(queries, lambda query: query.classifier).items():
        logits = cast(list[Tensor], [query.logits for query in own])
        if not (scale := classifier.spec.novelty):
            outputs |= {query: Output(row, None) for query, row in zip(own, logits, strict=True)}
            continue
        distances = cast(list[float], [query.distance for query in own])
        lengths = [len(query.tokens) for query in own]
        found = novelties(scale, evidence(distances, lengths, torch.stack(logits)))
        for query, row, novelty in zip(own, logits, found, strict=True):
            if share := damping(novelty):
                outputs[query] = Output(classifier.task.damp(row, share), novelty, row)
            else:
                outputs[query] = Output(row, novelty)
    return [outputs[query] for query in queries]


def _batched(queries: Sequence[Query[Any]], max_tokens: int) -> list[list[Query[Any]]]:
    groups = in_batches([query.tokens for query in queries], max_tokens)
    return [[queries[at] for at in group] for group in groups]
