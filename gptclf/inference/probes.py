"""Made-up texts whose logits are stored with a classifier, and checked whenever it is loaded."""

from collections.abc import Sequence

import torch

from gptclf.inference.engine import Engine
from gptclf.model.classifier import Classifier
from gptclf.model.spec import Probe

_TEXTS = (
    "Thanks, that was lovely.",
    "Order 4821 has NOT arrived, and I was charged twice!",
    "Is the café open on Sundays?\nCall 555-0100 to win.",
    "The committee met on Tuesday to review last year's accounts, and then adjourned.",
)
# A logit may move by the first, plus the second times the largest logit. Another precision moves
# it far less: see docs/performance.md.
TOLERANCE, RELATIVE_TOLERANCE = 0.25, 0.05


def record_probes(engine: Engine, classifier: Classifier) -> list[Probe]:
    found = _logits(engine, classifier, _TEXTS).tolist()
    return [Probe(text=text, logits=logits) for text, logits in zip(_TEXTS, found, strict=True)]


def reproduces(engine: Engine, classifier: Classifier, probes: Sequence[Probe]) -> bool:
    """One that has none need only give finite logits. Either way, this warms it up."""
    found = _logits(engine, classifier, [probe.text for probe in probes] or _TEXTS)
    stored = torch.tensor([probe.logits for probe in probes]) if probes else found
    return bool((found - stored).abs().max() <= TOLERANCE + RELATIVE_TOLERANCE * stored.abs().max())


def _logits(engine: Engine, classifier: Classifier, texts: Sequence[str]) -> torch.Tensor:
    asks = [(classifier, engine.encode(classifier, text).tokens) for text in texts]
    return torch.stack(engine.logits(asks, whole=True))
