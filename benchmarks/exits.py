"""What early exits change, on labelled rows and on texts unlike those trained on.

python benchmarks/exits.py STORE NAME FILE [OTHER]

It compares the live version with itself through every block. OTHER is a labelled file from another
task. All is in fp32 except the last lines, which show how far the other texts of a batch move a
probability in each faster precision.
"""

import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import gptclf
from gptclf.backends import CPU, native_precisions
from gptclf.classifiers.base import Classifier
from gptclf.data.reader import read_labelled
from gptclf.inference.engine import Engine
from gptclf.inference.load import load_for_inference, stored_base
from gptclf.records.data import Row
from gptclf.store.store import Store

SAMPLE, BATCH = 300, 32  # texts
CONFIDENT = 0.9


class Probabilities(NamedTuple):
    with_exits: Tensor  # [texts, classes]
    without_exits: Tensor


def classify(engine: Engine, classifier: Classifier, texts: Sequence[str]) -> Probabilities:
    tokens = [engine.encode(classifier, text).tokens for text in texts]
    served, traced = [], []
    for start in range(0, len(tokens), BATCH):
        batch = tokens[start : start + BATCH]
        served += engine.logits([(classifier, text) for text in batch])
        traced += [torch.as_tensor(query.logits) for query in engine.trace(classifier, batch)]
    return Probabilities(torch.stack(served).softmax(1), torch.stack(traced).softmax(1))


def describe_changes(title: str, probs: Probabilities) -> str:
    served, whole = probs
    moved = ((served - whole).abs().amax(1) > 1e-4).float().mean()
    changed = (served.argmax(1) != whole.argmax(1)).float().mean()
    return (
        f"{title}: of {len(served):,}, {moved:.1%} are moved by an exit and {changed:.1%} change "
        f"their label; mean confidence {served.amax(1).mean():.3f} with exits, "
        f"{whole.amax(1).mean():.3f} without"
    )


def describe_accuracy(probs: Probabilities, truth: Tensor) -> str:
    served, whole = (own.argmax(1) == truth for own in probs)
    return (
        f"  accuracy {served.float().mean():.2%} with exits, {whole.float().mean():.2%} without; "
        f"exits turn {int((whole & ~served).sum())} from right to wrong "
        f"and {int((served & ~whole).sum())} from wrong to right"
    )


def describe_confidence(probs: Probabilities) -> str:
    served, whole = ((own.amax(1) > CONFIDENT).float().mean() for own in probs)
    return f"  answered above {CONFIDENT}: {served:.1%} with exits, {whole:.1%} without"


def compare(
    engine: Engine, classifier: Classifier, rows: Sequence[Row], other: Sequence[Row]
) -> Iterator[str]:
    probs = classify(engine, classifier, [row.text for row in rows])
    truth = torch.tensor([classifier.spec.labels.index(row.labels[0]) for row in rows])
    yield describe_changes("As they are", probs)
    yield describe_accuracy(probs, truth)
    texts = sample_texts(rows)
    altered = {
        "The last word": [" ".join(text.split()[-1:]) for text in texts],
        "The last three words": [" ".join(text.split()[-3:]) for text in texts],
        "In capitals": [text.upper() for text in texts],
    }
    for title, own in altered.items():
        yield describe_changes(title, classify(engine, classifier, own))
    if other:
        probs = classify(engine, classifier, sample_texts(other))
        yield describe_changes("Another task's", probs)
        yield describe_confidence(probs)


def sample_texts(rows: Sequence[Row]) -> list[str]:
    return [row.text for row in random.Random(0).sample(rows, min(SAMPLE, len(rows)))]


def main(folder: str, name: str, file: str, other: str | None = None) -> None:
    store = Store.of(folder)
    version = store.version(name, gptclf.load(name, store=store).version)
    manifest = version.manifest(version.artifact_hash())
    if not manifest.spec.exits:
        sys.exit(f"{version} has no early exit. A higher --max-exit-cost may give it one")
    print("Exits after this many blocks:", [one.depth for one in manifest.spec.exits])
    engine = Engine(stored_base(store, manifest.base), CPU, torch.float32)
    classifier = load_for_inference(version, manifest, engine)
    rows = read_labelled(Path(file)).rows
    for line in compare(engine, classifier, rows, read_labelled(Path(other)).rows if other else []):
        print(line, flush=True)

    tokens = [engine.encode(classifier, text).tokens for text in sample_texts(rows)]
    for precision in native_precisions(CPU, classifier.method)[:-1]:
        faster = engine.at(precision)
        classifier = load_for_inference(version, manifest, faster)
        alone = torch.cat([faster.classify(classifier, [text]) for text in tokens])
        moved = (faster.classify(classifier, tokens) - alone).abs().max()
        print(f"In {precision}, a batch moves a probability by at most {moved:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
