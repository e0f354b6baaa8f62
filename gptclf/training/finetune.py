"""From a base and labelled rows to a trained, scored classifier."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gptclf.data.dataset import Dataset
from gptclf.data.splits import SIDES
from gptclf.inference.engine import Engine
from gptclf.model.classifier import Classifier
from gptclf.model.device import describe_device
from gptclf.model.packing import Tokens
from gptclf.model.spec import Spec
from gptclf.model.swap import swap_head
from gptclf.model.tuned import Full, Tuned
from gptclf.model.untouched import Untouched
from gptclf.progress import SILENT, Reporter
from gptclf.training.cache import frozen_work
from gptclf.training.checkpoints import Checkpoints
from gptclf.training.convex import Judged, fit_pool_head, fold_bias
from gptclf.training.evaluation import evaluate
from gptclf.training.exits import ExitFitter
from gptclf.training.loop import Loop
from gptclf.training.mix import Mix
from gptclf.training.records import Epoch, Evaluation, Forgetting, Prediction, Settings, Training
from gptclf.training.selection import Selection
from gptclf.training.targets import as_targets
from gptclf.training.team import ALONE, Team
from gptclf.training.thresholds import abstain_threshold, label_thresholds

MOST_POOLED = 20_000  # rows of a side that `pool_head` is fitted or judged on, to bound memory
ROWS_TO_FOLD_BIAS = 256


class Trained(NamedTuple):
    classifier: Classifier
    training: Training
    evaluation: Evaluation
    predictions: list[Prediction]


def finetune(
    engine: Engine,
    spec: Spec,
    dataset: Dataset,
    settings: Settings,
    reporter: Reporter = SILENT,
    checkpoints: Checkpoints | None = None,
    examine: Callable[[Classifier], Forgetting | None] = lambda classifier: None,
    general: Sequence[Tokens] = (),
    team: Team = ALONE,
) -> Trained:
    """`examine` runs the suite on each checkpoint. `general` is what `settings.mix` draws from.

    Every worker of the team calls this, and the leader's result is the run's.
    """
    started = time.monotonic()
    tokenizer, sides = engine.base.tokenizer, dataset.sides
    encoded = {s: [spec.encoding.encode(tokenizer, row.text) for row in sides[s]] for s in SIDES}
    train, validation, test = ([text.tokens for text in encoded[side]] for side in SIDES)
    truncated = sum(text.truncated for side in SIDES for text in encoded[side])
    if truncated:
        limit = spec.encoding.max_tokens
        reporter.say(f"{truncated:,} texts are cut to their first {limit} tokens (--max-tokens)")

    torch.manual_seed(settings.seed)
    classifier = untrained(engine, spec, train)
    targets = as_targets(sides["train"] + sides["validation"], spec.labels).to(engine.device)
    rows = torch.arange(len(targets)).tensor_split([len(train)])
    known = rows[1][(targets[rows[1]].any(1) | spec.multi_label).cpu()]
    pooling = [side[torch.randperm(len(side))[:MOST_POOLED]] for side in (rows[0], known)]
    team.follow([*pooling, *classifier.state_dict().values()])
    with ExitStack() as cleanup:
        work = frozen_work(
            engine.trunk,
            train + validation,
            classifier.needs,
            torch.cat(pooling),
            settings.epochs,
            cleanup,
            reporter,
            team,
        )
        mix = Mix(engine, general, settings) if settings.mix else None
        loop = Loop(classifier, work, targets[: len(train)], settings, reporter, mix)
        selection = Selection(loop, rows[1], targets[len(train) :])
        if saved := checkpoints and checkpoints.load():
            loop.restore(saved.pop("loop"))
            selection.restore(saved.pop("selection"))
            reporter.say(f"Resuming after step {loop.done:,}")
        team.require_same(resumed_at := loop.done)
        for loss in loop.steps():
            if loss is not None:
                # Only now, because an epoch that is not kept is what yields the features.
                if classifier.pool_head and not selection.epochs:
                    fitted, judges = (Judged(work.pooled(side), targets[side]) for side in pooling)
                    how = loop.prior, spec.multi_label, engine.precision
                    if team.leads:
                        fit_pool_head(classifier.pool_head, fitted, judges, *how)
                    del fitted, judges
                team.follow(classifier.state_dict().values())  # unlike machines round differently
                forgetting = examine(classifier) if team.leads else None
                reporter.say(_in_words(selection.consider(loss, forgetting)))
            if checkpoints and team.leads and (loss is not None or checkpoints.due):
                checkpoints.save({"loop": loop.state(), "selection": selection.state()})

        classifier.load_state_dict(selection.weights)
        classifier.eval()
        logits = selection.logits.to(engine.device)
        team.follow([logits, *classifier.state_dict().values()])  # it alone knows what forgot
        if isinstance(classifier, Tuned):
            some = pooling[0][:ROWS_TO_FOLD_BIAS].sort().values
            fold_bias(classifier.out_head, work.map(partial(classifier.state, work.trunk), some))
            logits = work.map(partial(classifier, work.trunk), rows[1]) if validation else logits
        elif isinstance(classifier, Untouched) and settings.early_exit and not spec.multi_label:
            fitter = ExitFitter(classifier, work, targets, logits)
            logits = fitter.fit(pooling[0]) if validation else logits

    probs = classifier.activate(logits).cpu()
    thresholds = _thresholds(spec, settings, probs, selection.targets.cpu())
    classifier.spec = classifier.spec.model_copy(update={"thresholds": thresholds})
    training = Training(
        settings=settings,
        device=describe_device(engine.device),
        workers=team.size,
        rows=len(train),
        truncated=truncated,
        epochs=selection.epochs,
        chosen_epoch=selection.chosen_epoch,
        resumed_at=resumed_at,
        seconds=time.monotonic() - started,
    )
    # Test rows are first seen here, by the engine that will serve the classifier.
    test_probs = team.gather(
        torch.arange(len(test)),
        lambda own: engine.classify(classifier, [test[row] for row in own.tolist()], reporter),
    )
    return Trained(classifier, training, *evaluate(classifier.spec, dataset, probs, test_probs))


def untrained(engine: Engine, spec: Spec, texts: Sequence[Tokens]) -> Classifier:
    """The classifier that is to learn from these texts, on the engine's device."""
    used = sorted({token for text in texts for token in text}) if spec.method == "full" else []
    classifier = swap_head(engine.base.model, spec.model_copy(update={"tuned_tokens": len(used)}))
    if isinstance(classifier, Full):
        classifier.token_ids.copy_(torch.tensor(used))
    return classifier.to(engine.device)


def _in_words(epoch: Epoch) -> str:
    line = f"  training loss {epoch.train_loss:.4f}"
    if epoch.validation_loss is not None:
        line += f", validation loss {epoch.validation_loss:.4f}"
    return line + (f"; suite: {epoch.forgetting}" if epoch.forgetting else "")


def _thresholds(spec: Spec, settings: Settings, probs: Tensor, true: Tensor) -> list[float] | None:
    if spec.multi_label:
        return label_thresholds(probs, true)
    if settings.target_precision:
        return [abstain_threshold(probs, true, settings.target_precision)] * len(spec.labels)
    return None
