"""What early exits change, on labelled rows and on texts unlike those trained on.

python benchmarks/exits.py STORE NAME FILE [OTHER]

OTHER is a labelled file from another task. All is in fp32, but for the last lines: how far the
other texts of a batch move a probability in each faster precision.
"""

import random
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import gptclf
from gptclf.backends import CPU, native_precisions
from gptclf.classifiers.base import Classifier
from gptclf.data.reader import read_labelled
from gptclf.inference.engine import Engine
from gptclf.inference.load import stored_base
from gptclf.model.batch import Tokens
from gptclf.store.store import Store

ALTERED, BATCH = 300, 32


def probs(engine: Engine, head: Classifier, texts: Sequence[Tokens], whole: bool) -> torch.Tensor:
    batches = [
        [(head, text) for text in texts[at : at + BATCH]] for at in range(0, len(texts), BATCH)
    ]
    return torch.stack(
        [row for asks in batches for row in engine.logits(asks, whole=whole)]
    ).softmax(1)


def main(folder: str, name: str, file: str, other: str | None = None) -> None:
    store = Store.of(folder)
    version = store.version(name, gptclf.load(name, store=store).version)
    manifest = version.manifest(version.artifact_hash())
    engine = Engine(stored_base(store, manifest.base), CPU, torch.float32)
    head = version.ready(manifest, engine)
    rows = read_labelled(Path(file)).rows
    sample = [row.text for row in random.Random(0).sample(rows, min(ALTERED, len(rows)))]
    kinds = {"as they are": [row.text for row in rows]}
    for count in (1, 3):
        kinds[f"the last {count} words"] = [" ".join(text.split()[-count:]) for text in sample]
    kinds["in capitals"] = [text.upper() for text in sample]
    if other:
        kinds["another task's"] = [row.text for row in read_labelled(Path(other)).rows[:ALTERED]]
    for kind, texts in kinds.items():
        tokens = [engine.encode(head, text).tokens for text in texts]
        served, whole = (probs(engine, head, tokens, whole) for whole in (False, True))
        left = ((served - whole).abs().amax(1) > 1e-4).float().mean()
        changed = (served.argmax(1) != whole.argmax(1)).float().mean()
        print(
            f"{kind}: of {len(texts):,}, {left:.1%} are moved by an exit and {changed:.1%} change "
            f"their label; confidence {served.amax(1).mean():.3f}, whole {whole.amax(1).mean():.3f}"
        )
        if kind == "as they are":
            truth = torch.tensor([head.spec.labels.index(row.labels[0]) for row in rows])
            right = [(found.argmax(1) == truth).float().mean() for found in (served, whole)]
            print("  accuracy {:.2%}, whole {:.2%}".format(*right))
    tokens = [engine.encode(head, text).tokens for text in sample]
    for precision in native_precisions(CPU, head.spec.method)[:-1]:
        faster = engine.at(precision)
        alone = torch.cat([faster.classify(head, [text]) for text in tokens])
        print(f"{precision}: {(faster.classify(head, tokens) - alone).abs().max():.4f} at most")


if __name__ == "__main__":
    main(*sys.argv[1:])
