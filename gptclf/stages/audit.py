"""Ranks a file's rows by the chance that their labels are wrong. Nothing is trained or stored."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gptclf.backends import choose_device
from gptclf.classifiers.activations import Needs, pooled_features
from gptclf.classifiers.base import FrozenBody
from gptclf.classifiers.tasks import MultiLabel, SingleLabel
from gptclf.data.dataset import Dataset, build_dataset
from gptclf.data.profile import respell, spellings
from gptclf.data.reader import Labelled
from gptclf.errors import InputError
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import load_base
from gptclf.model.hub import locate_base
from gptclf.progress import SILENT, Reporter
from gptclf.records.config import RunConfig
from gptclf.records.data import FIELD_SEPARATOR, row_hash
from gptclf.training.finetune import make_encoding
from gptclf.training.label_noise import LeaveOneOut
from gptclf.training.memory import require_room

DOUBTFUL = 0.2  # a chance of a wrong label that is worth the seconds that checking it takes
MIN_TEXTS = 20
MAX_TEXTS = 12_000  # that are compared with each other. More are audited in random parts


class AuditedRow(NamedTuple):
    row: int  # its number in the file, as a spreadsheet shows it
    text: str | tuple[str, ...]  # its fields, if it has several
    label: str | list[str]
    suggested_label: str | list[str]  # the likeliest, which for most rows is the label itself
    chance_wrong: float

    @property
    def doubtful(self) -> bool:
        return self.chance_wrong > DOUBTFUL


def audit_rows(file: Labelled, config: RunConfig, reporter: Reporter = SILENT) -> list[AuditedRow]:
    """Return every row, the most doubtful first. `config` gives the base and the device."""
    rows = respell(file.rows, spellings(file.rows))
    dataset = build_dataset({"train": file}, {}, config.seed)
    repeats = defaultdict(list)  # which are left out together, or they would vouch for each other
    for at, row in enumerate(rows):
        repeats[row_hash(row.text)].append(at)
    if len(repeats) < MIN_TEXTS:
        raise InputError(f"an audit needs {MIN_TEXTS} distinct texts, and there are {len(repeats)}")
    engine, labels = _load(config, dataset), dataset.labels
    task = MultiLabel(labels, [0.5] * len(labels)) if dataset.multi_label else SingleLabel(labels)

    def shown(own: Sequence[str]) -> str | list[str]:
        return own[0] if task.exclusive else sorted(own)

    texts, audited = [repeats[key] for key in sorted(repeats)], []
    parts = math.ceil(len(texts) / MAX_TEXTS)
    for part in (texts[start::parts] for start in range(parts)):
        features = read_features(engine, [rows[same[0]].text for same in part], config, reporter)
        places = [at for same in part for at in same]
        text_of = torch.repeat_interleave(torch.tensor([len(same) for same in part]))
        given = task.targets([rows[at].labels for at in places])
        probs = LeaveOneOut(features).true_label_probs(given, text_of, exclusive=task.exclusive)
        chances = (probs - given.float()).abs().amax(1).tolist()
        for at, best, chance in zip(places, task.scored_labels(probs), chances, strict=True):
            first, *others = rows[at].text.split(FIELD_SEPARATOR)
            text, label = (first, *others) if others else first, shown(rows[at].labels)
            audited.append(AuditedRow(file.numbers[at], text, label, shown(best), chance))
    return sorted(audited, key=lambda one: (-one.chance_wrong, one.row))


def read_features(
    engine: Engine, texts: Sequence[str], config: RunConfig, reporter: Reporter
) -> Tensor:
    """Return what the `pool_head` of a classifier would read: [texts, features], on the CPU."""
    model, tokenizer = engine.base.model.config, engine.base.tokenizer
    encoding = make_encoding(config, model, tokenizer)
    mean_at, last_at = FrozenBody.depths_to_pool(model.layers)
    needs = Needs(pooled=(*(("mean", at) for at in mean_at), *(("last", at) for at in last_at)))
    tokens = [encoding.encode(tokenizer, text).tokens for text in texts]
    return pooled_features(engine.backbone, tokens, needs, reporter)


def _load(config: RunConfig, dataset: Dataset) -> Engine:
    device = choose_device(config.device, strict=True)
    like_a_run = config.model_copy(update={"method": "linear"})
    require_room(locate_base(config.base, weights=False), like_a_run, dataset, device, SILENT)
    return Engine(load_base(locate_base(config.base), device), device)
