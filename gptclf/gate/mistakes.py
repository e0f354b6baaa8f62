"""Weighs the words of the worst mistakes for the report, in a small share of a run's time."""

from collections.abc import Sequence

from gptclf.classifiers.base import Classifier
from gptclf.inference.engine import Engine
from gptclf.inference.explain import Ablation
from gptclf.records.data import Row, row_hash
from gptclf.records.gate import Fitness, ReportedRow, WordWeights

MAX_EXPLAINED = 5
# Each word takes a pass over its text. Those passes may have this share of the test rows' tokens,
# or else this much work, in tokens times weights: 4,000 tokens of GPT-2, or 290 of a 1.7B base.
SHARE_OF_TEST, MIN_WORK, MIN_WORK_ON_GPU = 0.25, 5e11, 1e14
_CHARACTERS_IN_A_TOKEN = 4


def with_word_weights(
    fitness: Fitness, engine: Engine, classifier: Classifier, test: Sequence[Row]
) -> Fitness:
    """Explain the first mistakes that may be shown, and pass over any that would take too long."""
    texts, spec = {row_hash(row.text): row.text for row in test}, classifier.spec
    lengths = (len(text) / _CHARACTERS_IN_A_TOKEN for text in texts.values())
    tokens = sum(min(length, spec.encoding.max_tokens) for length in lengths)
    work = MIN_WORK_ON_GPU if engine.device.type == "cuda" else MIN_WORK
    room = max(SHARE_OF_TEST * tokens, work / engine.base.model.config.size)
    mistakes, explained = list(fitness.mistakes), 0
    for at, row in enumerate(mistakes):
        label = _label_to_explain(row, spec.labels)
        if explained == MAX_EXPLAINED or not (label and row.text and row.row in texts):
            continue
        encoded = engine.encode(classifier, texts[row.row])
        if encoded.truncated:  # its words would pass for the whole text
            continue
        ablation = Ablation(engine.base.tokenizer, spec, encoded, label)
        if (cost := sum(map(len, ablation.texts))) <= room:
            room, explained = room - cost, explained + 1
            words = ablation.explain(engine.bulk_outputs(classifier, ablation.texts)).words
            weights = WordWeights(label=label, words=list(words))
            mistakes[at] = row.model_copy(update={"weights": weights})
    return fitness.model_copy(update={"mistakes": mistakes})


def _label_to_explain(row: ReportedRow, known: Sequence[str]) -> str | None:
    """Choose a label that was wrongly given, or else one that was missed."""
    given = [label for label in row.candidate if label not in row.labels]
    missed = [label for label in row.labels if label not in row.candidate and label in known]
    return next(iter(given + missed), None)
