"""From a base and labelled rows to a trained, scored classifier."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from gptclf.choices import MODULES, USUAL_MIX, MethodName
from gptclf.classifiers import CLASSIFIERS, swap_head
from gptclf.classifiers.base import Classifier, FrozenBody, TunedBody
from gptclf.classifiers.few_shot import QUESTION
from gptclf.classifiers.ngrams import buckets_for
from gptclf.data.dataset import Dataset
from gptclf.errors import InputError
from gptclf.inference.engine import Engine
from gptclf.model.batch import Tokens
from gptclf.model.checkpoint import Base
from gptclf.model.config import ModelConfig
from gptclf.model.tokenizer import Tokenizer
from gptclf.progress import SILENT, Reporter
from gptclf.records.classifier import METHODS, ClassifierSpec, Method, Tokenization
from gptclf.records.config import RunConfig
from gptclf.records.data import SPLITS, Split
from gptclf.records.training import Epoch, Evaluation, Forgetting, Prediction, Settings, Training
from gptclf.training.activation_cache import ActivationCache
from gptclf.training.checkpoints import BestCheckpoint, Checkpoints
from gptclf.training.distributed import ONE_WORKER, WorkerGroup
from gptclf.training.exits import ExitFitter, RowRoles, reserve_rows
from gptclf.training.linear_fits import Examples, fit_linear_head, fit_ngram_head, fold_bias
from gptclf.training.loop import Loop, Mix
from gptclf.training.metrics import evaluate
from gptclf.training.novelty import add_novelty

MAX_TOKENS = 256
RANK = 16
BATCH_SIZE = 32

# A tuned body gets more epochs from few rows, to reach a useful number of steps, and one from many.
MIN_STEPS, MAX_EPOCHS, ROWS_FOR_ONE_EPOCH = 150, 10, 48_000
MAX_ROWS_SEEN = 200_000  # over all the epochs of a frozen body, which are cheap
ROWS_FOR_LARGE_BATCHES, LARGE_BATCH_SIZE, LARGE_BATCH_RATE = 4800, 64, 2e-3
# The validation rows are learned last, among the training rows, at this share of the rate.
LAST_EPOCHS, LAST_RATE, LAST_REPEATS = 2, 0.5, 2
# A mix holds the body near the base, so the head must do more of the learning.
MIXED_HEAD_RATE = 10


def method_of(config: RunConfig, dataset: Dataset) -> MethodName:
    return "few-shot" if dataset.few_shot else config.method


def make_encoding(
    config: RunConfig, model: ModelConfig, tokenizer: Tokenizer, question: Tokens = ()
) -> Tokenization:
    room = model.short_context - 2 - len(question)  # the start token, and readout's own
    if (config.max_tokens or 0) > room:
        raise InputError(f"max_tokens is {config.max_tokens}, and the base has room for {room}")
    limit = config.max_tokens or min(MAX_TOKENS, room)
    return Tokenization(
        start_token=tokenizer.start,
        max_tokens=limit,
        # A tuned body can be exported, and transformers can cut a text only at one end.
        keep="start" if METHODS[config.method].tunes_body else "ends",
        keep_empty_fields=True,
        question=tuple(question),
    )


def make_spec(config: RunConfig, base: Base, dataset: Dataset) -> ClassifierSpec:
    model, method = base.model.config, method_of(config, dataset)
    question = base.tokenizer.encode(QUESTION, "text") if dataset.few_shot else []
    if config.target_precision and (
        dataset.multi_label or not (dataset.splits["validation"] or dataset.cross_validated)
    ):
        raise InputError("--target-precision needs validation rows, and one label for each row")
    mean_at, last_at = CLASSIFIERS[method].depths_to_pool(model.layers)
    return ClassifierSpec(
        method=method,
        labels=dataset.labels,
        multi_label=dataset.multi_label,
        encoding=make_encoding(config, model, base.tokenizer, question),
        depth=model.layers,
        rank=(config.rank or RANK) if METHODS[method].has_adapters else 0,
        modules=tuple(name for name in MODULES if name in (config.modules or MODULES)),
        adapters_from=model.layers // 2 if method == "readout" else 0,
        readout_from=base.tokenizer.newline,
        mean_at=mean_at,
        last_at=last_at,
        ngram_buckets=buckets_for(len(dataset.labels)) if method in ("readout", "linear") else 0,
    )


def make_settings(config: RunConfig, rows: int, name: MethodName | None = None) -> Settings:
    method = METHODS[name or config.method]
    batch_size, lr, head_lr = BATCH_SIZE, method.lr, method.head_lr
    if method.large_batches and rows >= ROWS_FOR_LARGE_BATCHES:
        batch_size, lr, head_lr = LARGE_BATCH_SIZE, LARGE_BATCH_RATE, LARGE_BATCH_RATE
    batch_size = config.batch_size or batch_size
    if mix := config.mix or (USUAL_MIX if config.mix_data else 0):
        head_lr *= MIXED_HEAD_RATE
    frozen = bool(method.epochs) and not method.tunes_body
    return Settings(
        lr=config.lr or lr,
        head_lr=head_lr * config.lr / lr if config.lr else head_lr,
        epochs=config.epochs or _usual_epochs(method, max(rows, 1), batch_size),
        stops_early=frozen and not config.epochs,
        averages=frozen,
        learns_validation=frozen and not config.validation,  # a file of them stays held out
        batch_size=batch_size,
        seed=config.seed,
        target_precision=config.target_precision,
        mix=mix,
        on_forgetting=config.on_forgetting,
        early_exit=config.early_exit,
        max_exit_cost=config.max_exit_cost,
    )


def _usual_epochs(method: Method, rows: int, batch_size: int) -> int:
    if not method.tunes_body:
        return min(method.epochs, max(MAX_ROWS_SEEN // rows, 1))
    usual = 1 if rows >= ROWS_FOR_ONE_EPOCH else method.epochs
    return max(usual, min(math.ceil(MIN_STEPS / math.ceil(rows / batch_size)), MAX_EPOCHS))


MAX_POOLED = 20_000  # rows of a split that a linear head is fitted or judged on, to bound memory
ROWS_TO_FOLD_BIAS, ROWS_TO_KEEP_CONFIDENCE = 256, 400


class Trained(NamedTuple):
    classifier: Classifier
    training: Training
    evaluation: Evaluation
    predictions: list[Prediction]


@dataclass
class Trainer:
    """Every worker of the group runs one, and the result of rank 0 is the run's."""

    engine: Engine
    settings: Settings
    reporter: Reporter = SILENT
    checkpoints: Checkpoints | None = None
    run_suite: Callable[[Classifier], Forgetting | None] = lambda classifier: None  # on each epoch
    general: Sequence[Tokens] = ()  # what `settings.mix` draws from
    workers: WorkerGroup = ONE_WORKER

    def train(self, spec: ClassifierSpec, dataset: Dataset) -> Trained:
        started, engine, settings = time.monotonic(), self.engine, self.settings
        texts, truncated = self._encode(spec, dataset)
        with engine.backend.seeded(settings.seed), ExitStack() as cleanup:
            classifier = swap_head(engine.base.model, spec)
            classifier.prepare_to_learn(texts["train"])
            classifier.with_autocast(engine.device, engine.dtype)
            labels = [row.labels for row in dataset.splits["train"] + dataset.splits["validation"]]
            targets = classifier.task.targets(labels).to(engine.device)
            # From here on, a row is an index into the training and then the validation texts.
            seen = texts["train"] + texts["validation"]
            rows = self._assign_rows(classifier, seen, targets, len(texts["train"]))
            pooled = torch.cat([rows.fitting, rows.judging])
            cache = ActivationCache(engine.backbone, seen, classifier.needs, pooled, self.workers)
            if settings.epochs > 1 and (classifier.needs.depth or classifier.needs.kv_depth):
                cache.fill(cleanup, self.reporter)
            best, resumed_at = self._run_epochs(classifier, cache, targets, rows)
            probs = self._finish(classifier, cache, targets, rows, best)
            known = targets[rows.validation].cpu()
            thresholds = classifier.task.fit_thresholds(probs, known, settings.target_precision)
            classifier.spec = classifier.spec.model_copy(update={"thresholds": thresholds})
            # Early exits were checked against these very weights, which must then stay. And with
            # no cache, the rows would cost more passes through the base.
            learns = settings.learns_validation and not classifier.exits
            learns = learns and bool(len(rows.judging) and cache.stored)
            if learns:
                self._learn_validation(best, targets, rows)
            probs = add_novelty(classifier, cache, rows, probs)

        epochs = {
            "epochs": best.epochs,
            "chosen_epoch": best.chosen_epoch,
            "learned_validation": learns,
            "resumed_at": resumed_at,
        }
        training = self._record(started, len(rows.train), truncated).model_copy(update=epochs)
        # The test rows are first seen here, by the engine that will serve the classifier.
        test = self._classify(classifier, texts["test"], torch.arange(len(texts["test"])))
        evaluation, predictions = evaluate(classifier.task, dataset, probs, test)
        return Trained(classifier, training, evaluation, predictions)

    def _record(self, started: float, rows: int, truncated: int) -> Training:
        """Return the record of a run with no epochs."""
        return Training(
            settings=self.settings,
            device=self.engine.backend.describe(),
            device_type="cuda" if self.engine.device.type == "cuda" else "cpu",
            precision=self.engine.precision,
            workers=self.workers.size,
            rows=rows,
            truncated=truncated,
            epochs=[],
            chosen_epoch=0,
            resumed_at=0,
            seconds=time.monotonic() - started,
        )

    def _encode(
        self, spec: ClassifierSpec, dataset: Dataset
    ) -> tuple[dict[Split, list[Tokens]], int]:
        """Return each split's tokens, and the number of texts that were cut."""
        encode = partial(spec.encoding.encode, self.engine.base.tokenizer)
        encoded = {split: [encode(row.text) for row in dataset.splits[split]] for split in SPLITS}
        if truncated := sum(text.truncated for split in SPLITS for text in encoded[split]):
            limit = spec.encoding.max_tokens
            self.reporter.say(f"{truncated:,} texts are cut to {limit} tokens (--max-tokens)")
        return {split: [text.tokens for text in encoded[split]] for split in SPLITS}, truncated

    def _assign_rows(
        self, classifier: Classifier, texts: Sequence[Tokens], targets: Tensor, trained: int
    ) -> RowRoles:
        train, validation = torch.arange(len(texts)).tensor_split([trained])
        reserved, cost = validation[:0], self.settings.max_exit_cost
        can_exit = classifier.task.exclusive and not classifier.method.tunes_body
        if can_exit and self.settings.early_exit and cost:
            reserved = reserve_rows(texts, validation, cost)
        choosing = validation[~torch.isin(validation, reserved)]
        known = choosing[classifier.task.is_known(targets[choosing]).cpu()]
        fitting, judging = (own[torch.randperm(len(own))[:MAX_POOLED]] for own in (train, known))
        self.workers.broadcast([fitting, judging, *classifier.state_dict().values()])
        return RowRoles(train, validation, choosing, reserved, fitting, judging)

    def _run_epochs(
        self, classifier: Classifier, cache: ActivationCache, targets: Tensor, rows: RowRoles
    ) -> tuple[BestCheckpoint, int]:
        """Return the best epoch, and the step from which the run resumed."""
        settings, workers, checkpoints = self.settings, self.workers, self.checkpoints
        mix = None
        if settings.mix:
            mix = Mix(self.engine, cast(TunedBody, classifier), self.general, settings)
        loop = Loop(classifier, cache, targets[rows.train], settings, self.reporter, mix)
        best = BestCheckpoint(loop, rows.choosing, targets[rows.choosing])
        if saved := checkpoints and checkpoints.load():
            loop.restore(saved.pop("loop"))
            best.restore(saved.pop("best"))
            self.reporter.say(f"Resuming after step {loop.steps_done:,}")
        workers.require_same_step(resumed_at := loop.steps_done)
        stopped = settings.stops_early and best.has_stalled()
        for epoch_loss in () if stopped else loop.steps():
            if epoch_loss is not None:
                # Without a filled cache, it is the first epoch that yields the pooled features.
                if not best.epochs:
                    best.penalty = self._fit_heads(loop, targets, rows.fitting, rows.judging)
                # Machines round differently.
                workers.broadcast([*classifier.state_dict().values(), *loop.average])
                with loop.averaged():
                    forgetting = self.run_suite(classifier) if workers.is_rank_zero else None
                    self.reporter.say(_in_words(best.consider(epoch_loss, forgetting)))
            if checkpoints and workers.is_rank_zero and (epoch_loss is not None or checkpoints.due):
                checkpoints.save({"loop": loop.state(), "best": best.state()})
            if epoch_loss is not None and settings.stops_early and best.has_stalled():
                break
        return best, resumed_at

    def _fit_heads(
        self,
        loop: Loop,
        targets: Tensor,
        fitting: Tensor,
        judging: Tensor,
        penalty: float | None = None,
    ) -> float:
        """Fit those that need no epochs. Return `pool_head`'s penalty, which rank 0 alone needs."""
        classifier, task = loop.classifier, loop.classifier.task
        if classifier.ngram_head and self.workers.is_rank_zero:
            texts = loop.cache.texts_of(fitting)
            fit_ngram_head(classifier.ngram_head, texts, targets[fitting], task, loop.prior)
        if head := classifier.pool_head:
            train, validation = (
                Examples(loop.cache.pooled(own), targets[own]) for own in (fitting, judging)
            )
            if self.workers.is_rank_zero:
                dtype = self.engine.dtype
                return fit_linear_head(head, train, validation, task, loop.prior, dtype, penalty)
        return 0

    def _learn_validation(self, best: BestCheckpoint, targets: Tensor, rows: RowRoles) -> None:
        """Go on from the best epoch with those rows too, and keep their calibration."""
        usual, new, nothing = self.settings, rows.judging, rows.judging[:0]
        rates = {"lr": usual.lr * LAST_RATE, "head_lr": usual.head_lr * LAST_RATE}
        epochs = min(LAST_EPOCHS, usual.epochs // 2)
        settings = usual.model_copy(update=rates | {"epochs": epochs})
        classifier, cache = best.classifier, best.loop.cache
        with best.keeping_confidence(rows.fitting[-ROWS_TO_KEEP_CONFIDENCE:].sort().values):
            taught = torch.cat([rows.train, new.repeat(LAST_REPEATS)])
            loop = Loop(classifier, cache, targets, settings, self.reporter, rows=taught)
            for _ in loop.steps("With validation rows"):
                pass
            loop.swap_average()
            every = torch.cat([rows.fitting, new])
            self._fit_heads(best.loop, targets, every, nothing, best.penalty)

    def _finish(
        self,
        classifier: Classifier,
        cache: ActivationCache,
        targets: Tensor,
        rows: RowRoles,
        best: BestCheckpoint,
    ) -> Tensor:
        """Give the classifier its final weights, and return its validation probabilities."""
        best.put_back()
        best.calibrate()
        logits = best.logits.to(self.engine.device)
        self.workers.broadcast([logits])
        if classifier.method.tunes_body:
            some = rows.fitting[:ROWS_TO_FOLD_BIAS].sort().values
            fold_bias(
                classifier.out_head, cache.map(partial(classifier.state, cache.backbone), some)
            )
            logits = cache.map(partial(classifier, cache.backbone), rows.validation)
        if len(rows.reserved):
            classify = partial(self._classify, classifier, cache.texts)
            fitter = ExitFitter(cast(FrozenBody, classifier), cache, targets, rows, logits)
            fitter.fit(classify, cast(float, self.settings.max_exit_cost))
            return classify(rows.validation)
        return classifier.task.activate(logits).cpu()

    def _classify(self, classifier: Classifier, texts: Sequence[Tokens], rows: Tensor) -> Tensor:
        def classify_shard(shard: Tensor) -> Tensor:
            own = [texts[row] for row in shard.tolist()]
            return self.engine.classify(classifier, own, self.reporter)

        return self.workers.all_gather(rows, classify_shard)


def _in_words(epoch: Epoch) -> str:
    line = f"  training loss {epoch.train_loss:.4f}"
    if epoch.validation_loss is not None:
        line += f", validation loss {epoch.validation_loss:.4f}"
    return line + (f"; suite: {epoch.forgetting}" if epoch.forgetting else "")
