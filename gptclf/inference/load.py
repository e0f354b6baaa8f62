"""Loads bases and classifiers from a store, and checks that they still answer as they did."""

import filecmp
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

from gptclf.backends import CPU
from gptclf.classifiers import swap_head
from gptclf.classifiers.base import Classifier
from gptclf.errors import DamagedError
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import Base, load_base
from gptclf.records.classifier import Probe
from gptclf.records.gate import BaseRef
from gptclf.records.version import Manifest
from gptclf.store.store import Store, Version

_PROBE_TEXTS = (
    "Thanks, that was lovely.",
    "Order 4821 has NOT arrived, and I was charged twice!",
    "Is the café open on Sundays?\nCall 555-0100 to win.",
    "The committee met on Tuesday to review last year's accounts, and then adjourned.",
)
# An output may move by the first, plus the second times the largest output. Another precision
# moves it far less: see docs/performance.md.
TOLERANCE, RELATIVE_TOLERANCE = 0.25, 0.05


def store_base(store: Store, base: Base) -> None:
    """Copy the base's files into the store. A copy that is there already must be of this base."""

    def load_unless_identical(folder: Path) -> Base:
        _, different, missing = filecmp.cmpfiles(base.files[0].parent, folder, names, shallow=False)
        return load_base(folder) if different or missing else base

    key, names = f"bases/{base.hash}", [file.name for file in base.files]
    store.folder.create_copies(key, base.files)
    store.load_verified(key, load_unless_identical)


def stored_base(store: Store, ref: BaseRef, device: torch.device = CPU) -> Base:
    return store.load_verified(f"bases/{ref.hash}", partial(load_base, device=device))


def load_classifier(version: Version, manifest: Manifest, base: Base) -> Classifier:
    """Return the classifier as it was trained, for the caller to move to its device."""
    if base.hash != manifest.base.hash:
        raise DamagedError(f"{version} was trained on another base")
    with torch.random.fork_rng(devices=[]):  # leaves the host program's random numbers alone
        classifier = swap_head(base.model, manifest.spec)
    with version.weights(
        manifest
    ) as file:  # by its descriptor, it is the very file that was hashed
        classifier.load_state_dict(safetensors.torch.load_file(f"/dev/fd/{file.fileno()}"))
    return classifier.requires_grad_(False).eval()


def load_for_inference(version: Version, manifest: Manifest, engine: Engine) -> Classifier:
    """Return the classifier in the form that the engine runs fastest, checked and warmed up."""
    classifier = load_classifier(version, manifest, engine.base)
    classifier.for_inference(engine.device, engine.dtype)
    if not reproduces(engine, classifier, manifest.probes):
        raise DamagedError(f"{version} does not give the outputs that it gave when trained")
    return classifier


def record_probes(
    engine: Engine, classifier: Classifier, texts: Sequence[str] = _PROBE_TEXTS
) -> list[Probe]:
    """Record what the whole classifier and each of its early exits make of some made-up texts."""
    queries = engine.trace(classifier, [engine.encode(classifier, text).tokens for text in texts])
    return [
        Probe.model_construct(  # unvalidated, since `reproduces` must be able to see a NaN
            text=text,
            logits=torch.as_tensor(query.logits).tolist(),
            exits=[outputs.tolist() for outputs in query.exit_outputs],
        )
        for text, query in zip(texts, queries, strict=True)
    ]


def reproduces(engine: Engine, classifier: Classifier, stored: Sequence[Probe]) -> bool:
    """Return whether the outputs are the stored ones. If none were, they need only be finite."""
    found = record_probes(engine, classifier, [probe.text for probe in stored] or _PROBE_TEXTS)
    now, before = _by_head(found), _by_head(stored)
    if not all(outputs.isfinite().all() for outputs in now) or len(now) < len(before):
        return False
    return all(
        (new - old).abs().max() <= TOLERANCE + RELATIVE_TOLERANCE * old.abs().max()
        for new, old in zip(now, before, strict=False)
    )


def _by_head(probes: Sequence[Probe]) -> list[torch.Tensor]:
    """Return [probes, outputs] for the whole classifier, and then for each exit."""
    heads = zip(*([probe.logits, *probe.exits] for probe in probes), strict=True)
    return [torch.tensor(outputs) for outputs in heads]
