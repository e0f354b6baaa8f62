"""How well novelty tells strange texts apart, what it costs, and whether explanations are faithful.

python benchmarks/novelty.py TRAIN TEST [OTHER ...] [--hold-out 0.25] [--rows N] [--method NAME]

It trains in this process. Each OTHER is a labelled file on another topic, from which it draws texts
as long as the test texts. With --hold-out, training never sees that share of the classes.
"""

import argparse
import copy
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from gptclf.backends import CPU
from gptclf.choices import DEFAULT_BASE
from gptclf.classifiers.base import Classifier
from gptclf.data.dataset import build_dataset, labels_in
from gptclf.data.reader import Labelled, read_labelled
from gptclf.inference.engine import Engine, Output, probabilities
from gptclf.inference.explain import explain
from gptclf.model.batch import Tokens
from gptclf.model.checkpoint import load_base
from gptclf.model.hub import locate_base
from gptclf.records.config import RunConfig
from gptclf.records.data import Row, Source
from gptclf.training.few_shot import FewShotTrainer
from gptclf.training.finetune import Trainer, make_settings, make_spec
from gptclf.training.metrics import score

CONFIDENT = 0.9
REMOVED_WORDS = 2
TURNS = 5


def train(engine: Engine, config: RunConfig, rows: list[Row]) -> Classifier:
    files: dict[Source, Labelled] = {"train": Labelled(rows, "", ""), "test": Labelled([], "", "")}
    dataset = build_dataset(files, {}, config.seed, few_shot=config.wants_few_shot)
    spec = make_spec(config, engine.base, dataset)
    settings = make_settings(config, len(dataset.splits["train"]), spec.method)
    trainer = (FewShotTrainer if dataset.few_shot else Trainer)(engine, settings)
    return trainer.train(spec, dataset).classifier


def auroc(usual: Sequence[float], strange: Sequence[float]) -> float:
    return float((torch.tensor(strange)[:, None] - torch.tensor(usual)).sign().mean() + 1) / 2


def of_like_length(texts: Sequence[Tokens], like: Sequence[Tokens]) -> list[Tokens]:
    """Take the nearest in length to each of those, and no text twice."""
    left, taken = list(texts), []
    for wanted in like[: len(left)]:
        taken.append(min(left, key=lambda text: abs(len(text) - len(wanted))))
        left.remove(taken[-1])
    return taken


def describe_usual(classifier: Classifier, rows: Sequence[Row], found: Sequence[Output]) -> str:
    after, before = (
        score(classifier.task, rows, probabilities(classifier, found, damped=damped))
        for damped in (True, False)
    )
    assert after
    assert before
    quartiles = statistics.quantiles([one.novelty or 0 for one in found])
    return (
        f"{len(rows):,} test texts: novelty's quartiles {[round(at, 2) for at in quartiles]}; "
        f"{sum(one.undamped is not None for one in found) / len(rows):.1%} are damped, which takes "
        f"accuracy from {before.accuracy:.2%} to {after.accuracy:.2%} and calibration error from "
        f"{before.calibration_error:.4f} to {after.calibration_error:.4f}"
    )


def describe_strange(
    classifier: Classifier, usual: Sequence[Output], strange: Sequence[Output]
) -> str:
    sure, before = (probabilities(classifier, x, damped=False).amax(1) for x in (usual, strange))
    after = probabilities(classifier, strange).amax(1)
    by_novelty = auroc(*([one.novelty or 0 for one in x] for x in (usual, strange)))
    return (
        f"{len(strange):,} texts, AUROC {by_novelty:.3f} by novelty and "
        f"{auroc((-sure).tolist(), (-before).tolist()):.3f} by confidence; above {CONFIDENT} are "
        f"{(before > CONFIDENT).float().mean():.1%} undamped and "
        f"{(after > CONFIDENT).float().mean():.1%} damped"
    )


def describe_latency(engine: Engine, classifier: Classifier, texts: Sequence[str]) -> Iterator[str]:
    """Compare the CPU time from text to logits, in turns, with a twin that measures no novelty."""
    plain = copy.copy(classifier)
    plain.spec = classifier.spec.model_copy(update={"novelty": None})

    def answer(own: Classifier, some: Sequence[str]) -> None:
        engine.outputs([(own, engine.encode(own, text).tokens) for text in some])

    def compare(title: str, batches: Sequence[Sequence[str]], turns: int) -> str:
        slower, quicker = (0.0, 0.0)
        for batch in batches:
            calls = [lambda own=own, some=batch: answer(own, some) for own in (classifier, plain)]
            times = [[_cpu_seconds(call) for call in calls] for _ in range(turns)]
            with_novelty, without = map(min, zip(*times, strict=True))
            slower, quicker = slower + with_novelty, quicker + without
        each = quicker / sum(map(len, batches)) * 1000
        return f"  {title}: {each:.3f} ms a text, and {slower / quicker - 1:+.1%} with novelty"

    yield compare("One at a time", [[text] for text in texts[:10]], TURNS)
    if "0" in classifier.exits:
        asks = [engine.trace(plain, [engine.encode(plain, text).tokens])[0] for text in texts[:60]]
        early = [
            text for text, ask in zip(texts, asks, strict=False) if _leaves(ask.exit_outputs[0])
        ]
        yield compare("Those that leave before the first block", [[x] for x in early], 4 * TURNS)
        yield compare("The same in one batch", [early], 20 * TURNS)


def _leaves(exit_outputs: torch.Tensor) -> bool:
    *_, margin, distance = exit_outputs.tolist()
    return bool(margin > 0.25 and distance < 0.95)


def _cpu_seconds(call: Callable[[], None]) -> float:
    started = time.thread_time()
    call()
    return time.thread_time() - started


def describe_explanations(engine: Engine, classifier: Classifier, texts: Sequence[str]) -> str:
    """Remove the top words together, and then as many random ones."""
    pick, falls = random.Random(0), []
    for text in texts:
        found = explain(engine, classifier, text)
        places = sorted(range(len(found.words)), key=lambda at: -found.words[at].weight)
        if len(places) > 2 * REMOVED_WORDS:
            variants = [
                "".join(word.text for at, word in enumerate(found.words) if at not in removed)
                for removed in ([], places[:REMOVED_WORDS], pick.sample(places, REMOVED_WORDS))
            ]
            outputs = engine.bulk_outputs(classifier, _encoded(engine, classifier, variants))
            probs = probabilities(classifier, outputs, damped=False)
            own = probs[:, classifier.spec.labels.index(found.label)]
            falls.append(own[0] - own[1:])
    top, other = torch.stack(falls).T
    return (
        f"In {len(falls)} texts, removing the top {REMOVED_WORDS} words lowers the label's "
        f"probability by {top.mean():.3f}, and as many random ones by {other.mean():.3f}; "
        f"the top words do more in {int((top > other).sum())}"
    )


def _encoded(engine: Engine, classifier: Classifier, texts: Sequence[str]) -> list[Tokens]:
    return [engine.encode(classifier, text).tokens for text in texts]


def measure(engine: Engine, given: argparse.Namespace) -> Iterator[str]:
    pick = random.Random(given.seed)
    rows, test, *others = (
        pick.sample(own := read_labelled(file).rows, len(own))
        for file in (given.train, given.test, *given.others)
    )
    labels = sorted(labels_in(rows))
    unknown = set(pick.sample(labels, round(len(labels) * given.hold_out)))
    known = [row for row in rows if unknown.isdisjoint(row.labels)][: given.rows]
    settings = {"method": given.method, "epochs": given.epochs, "seed": given.seed}
    config = RunConfig(**{key: value for key, value in settings.items() if value is not None})
    classifier = train(engine, config, known)
    spec = classifier.spec
    yield f"{spec.method} on {len(known):,} rows, with exits at {[x.depth for x in spec.exits]}"

    def tokens(some: Sequence[Row]) -> list[Tokens]:
        return _encoded(engine, classifier, [row.text for row in some])

    usual = [row for row in test if unknown.isdisjoint(row.labels)][: given.texts]
    found = engine.bulk_outputs(classifier, tokens(usual))
    yield describe_usual(classifier, usual, found)
    strange = {
        str(file): of_like_length(tokens(own), tokens(usual)[: given.texts // 4])
        for file, own in zip(given.others, others, strict=True)
    }
    if unknown:
        held_out = [row for row in test if not unknown.isdisjoint(row.labels)]
        strange[f"{len(unknown)} classes held out"] = tokens(held_out[: given.texts])
    for title, own_tokens in strange.items():
        outputs = engine.bulk_outputs(classifier, own_tokens)
        yield f"{title}: {describe_strange(classifier, found, outputs)}"
    if given.explained:
        texts = [row.text for row in usual]
        yield from describe_latency(engine, classifier, texts)
        yield describe_explanations(engine, classifier, texts[: given.explained])


def arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("others", type=Path, nargs="*")
    parser.add_argument("--base", default=DEFAULT_BASE)
    parser.add_argument("--hold-out", type=float, default=0)
    parser.add_argument("--rows", type=int, help="to train on. By default, all")
    parser.add_argument("--texts", type=int, default=2400, help="to test on")
    parser.add_argument("--explained", type=int, default=50, help="0 also skips the timings")
    parser.add_argument("--method")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(words)


if __name__ == "__main__":
    given = arguments()
    for line in measure(Engine(load_base(locate_base(given.base)), CPU), given):
        print(line, flush=True)
