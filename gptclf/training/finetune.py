"""From a base and labelled rows to a trained, scored classifier."""

import time
from contextlib import ExitStack
from functools import partial
from itertools import compress

import torch
from torch import Tensor

from gptclf.data.dataset import Dataset
from gptclf.data.splits import SIDES, Side, row_hash
from gptclf.inference.engine import Engine
from gptclf.model.classifier import Classifier, swap_head
from gptclf.model.device import describe_device
from gptclf.model.spec import Spec
from gptclf.progress import SILENT, Reporter
from gptclf.training.cache import FrozenCache
from gptclf.training.convex import fit_pool_head
from gptclf.training.loop import epochs
from gptclf.training.records import Evaluation, Settings, Training
from gptclf.training.scores import score
from gptclf.training.selection import Selection


def finetune(
    engine: Engine, spec: Spec, dataset: Dataset, settings: Settings, reporter: Reporter = SILENT
) -> tuple[Classifier, Training, Evaluation]:
    started = time.monotonic()
    torch.manual_seed(settings.seed)
    classifier = swap_head(engine.base.model, spec).to(engine.device)
    encoded = {s: [engine.encode(classifier, row.text) for row in dataset.sides[s]] for s in SIDES}
    texts = {side: [text.tokens for text in encoded[side]] for side in SIDES}
    truncated = sum(text.truncated for side in SIDES for text in encoded[side])
    if truncated:
        limit = spec.encoding.max_tokens
        reporter.say(f"{truncated:,} texts are cut to their first {limit} tokens (--max-tokens)")

    index = {label: at for at, label in enumerate(spec.labels)}
    rows = dataset.sides["train"] + dataset.sides["validation"]
    targets = torch.tensor([index.get(row.label, -1) for row in rows])
    train, validation = torch.arange(len(rows)).tensor_split([len(texts["train"])])
    judges = validation[targets[validation] >= 0]  # an unknown label favours no epoch
    targets = targets.to(engine.device)
    trunk = engine.trunk
    with ExitStack() as cleanup:
        both = texts["train"] + texts["validation"]
        cache = FrozenCache(trunk, both, classifier.needs, cleanup, reporter)
        if classifier.pool_head:
            fit_pool_head(classifier.pool_head, cache.pooled, targets, train, judges)
        selection = Selection(classifier, trunk, cache, targets, judges)
        for loss in epochs(classifier, trunk, cache, targets, train, settings, reporter):
            epoch = selection.consider(loss)
            if epoch.validation_accuracy is not None:
                reporter.say(
                    f"  validation: loss {epoch.validation_loss:.4f}, "
                    f"accuracy {epoch.validation_accuracy:.2%}"
                )
        selection.restore_best()
        probs: dict[Side, Tensor] = {}
        if len(validation):
            probs["validation"] = cache.map(partial(classifier.probabilities, trunk), validation)
    training = Training(
        settings=settings,
        device=describe_device(engine.device),
        rows=len(train),
        truncated=truncated,
        epochs=selection.epochs,
        chosen_epoch=selection.chosen_epoch,
        seconds=time.monotonic() - started,
    )
    # Test rows are first seen here, by the engine that will serve the classifier.
    probs["test"] = engine.classify(classifier, texts["test"], reporter)
    return classifier, training, _evaluate(dataset, probs)


def _evaluate(dataset: Dataset, probs: dict[Side, Tensor]) -> Evaluation:
    pairs = {
        side: [
            (row.label, dataset.labels[guess])
            for row, guess in zip(dataset.sides[side], found.argmax(1).tolist(), strict=True)
        ]
        for side, found in probs.items()
    }
    trained = {row_hash(row.text) for row in dataset.sides["train"]}
    unseen = [row_hash(row.text) not in trained for row in dataset.sides["test"]]
    return Evaluation(
        validation=score(pairs.get("validation", [])),
        test=score(pairs["test"]),
        test_unseen=score(list(compress(pairs["test"], unseen))),
        unevaluated=sorted(set(dataset.labels) - {label for label, _ in pairs["test"]}),
    )
