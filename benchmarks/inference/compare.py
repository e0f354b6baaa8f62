"""One comparison, from a stored classifier and a labelled file to its results."""

import os
import random
import statistics
from argparse import Namespace
from collections.abc import Sequence
from importlib.metadata import distributions
from operator import eq
from pathlib import Path

import torch

import gptclf
from gptclf.backends import CPU, backend_for
from gptclf.data.reader import read_labelled
from gptclf.errors import InputError
from gptclf.inference.load import stored_base
from gptclf.records.data import Row
from gptclf.store.store import Store
from inference.convert import Converted
from inference.engines import FLOAT, PEERS, Contender, Ours, Theirs
from inference.heads import fitted_head
from inference.peak import measured_peaks
from inference.results import Figures, Results
from inference.turns import take_turns, time_command
from inference.worker import Worker

HEAD_TOKENS = 16_000  # that the peers' head is fitted on, and at most a third of the file
SINGLE_TURNS, SINGLE_SHARE = 6, 0.15  # of --seconds
MAX_PRECISE_FIRST = ["fp32", "bf16", "auto", "int8"]
LIBRARIES = {"torch", "transformers", "onnxruntime", "openvino", "nncf"}


def compare(given: Namespace) -> Results:
    torch.set_num_threads(threads := given.threads or torch.get_num_threads())
    os.environ["OMP_NUM_THREADS"] = str(threads)  # for the workers and the command
    store = Store.of(given.store)
    version = store.version(given.name, gptclf.load(given.name, given.version, store=store).version)
    manifest = version.manifest(version.artifact_hash())
    spec, base = manifest.spec, stored_base(store, manifest.base)
    if spec.multi_label:
        raise InputError("the comparison needs a classifier that gives one label")

    rows = list({row.text: row for row in read_labelled(given.file).rows}.values())
    random.Random(0).shuffle(rows)
    length = {row.text: len(spec.encoding.encode(base.tokenizer, row.text).tokens) for row in rows}
    fitted = min(int(HEAD_TOKENS / statistics.mean(length.values())), len(rows) // 3)
    # Set aside even with no peer to fit, so that every run times the same texts.
    for_head, rows = rows[:fitted], rows[fitted:][: given.texts]
    texts = [row.text for row in rows]
    engines = _engines(given, base.files[0].parent, for_head, spec.encoding.max_tokens, threads)
    # Of the whole network, so early exits can pass 100% of the peak.
    per_token = 2 * sum(
        p.numel() for block in base.model.blocks for p in block.parameters() if p.dim() == 2
    )
    del base

    peaks = measured_peaks()
    workers = {name: Worker(engine, texts[-1]) for name, engine in engines.items()}
    alone, how_alone = take_turns(workers, texts, False, given.seconds * SINGLE_SHARE, SINGLE_TURNS)
    bulk, how_bulk = take_turns(workers, texts, True, given.seconds, given.turns)
    count = len(next(iter(bulk.values())).labels)
    mean_tokens = statistics.mean(length[text] for text in texts[:count])

    figures = []
    for name, worker in workers.items():
        ours, rate = isinstance(engines[name], Ours), count / sum(bulk[name].seconds)
        alike = [other for other in engines if isinstance(engines[other], Ours) == ours]
        exact = min(alike, key=lambda other: MAX_PRECISE_FIRST.index(workers[other].precision))
        peak = peaks.get(worker.precision)
        figures.append(
            Figures(
                name=name,
                ours=ours,
                precision=worker.precision,
                accuracy=sum(
                    map(eq, bulk[name].labels, (row.labels[0] for row in rows[:count]), strict=True)
                )
                / count,
                agreement=sum(map(eq, bulk[name].labels, bulk[exact].labels, strict=True)) / count,
                bulk=rate,
                single=1 / statistics.mean(alone[name].seconds),
                share_of_peak=peak and rate * mean_tokens * per_token / peak,
                cold_start=worker.cold_start,
                memory=worker.finish(),
                settings={"in bulk": how_bulk[name], "alone": how_alone[name]},
            )
        )
    for own in figures:
        if isinstance(engine := engines[own.name], Ours) and "command" in given.engines:
            own.command = time_command(engine, texts[: max(int(own.bulk * given.seconds), 1)])
    return Results(
        base=manifest.base.id,
        method=spec.method,
        data="/".join(given.file.parts[-2:]),
        texts=count,
        single_texts=len(next(iter(alone.values())).labels),
        mean_tokens=mean_tokens,
        threads=threads,
        peaks=peaks,
        versions={
            found.name: found.version for found in distributions() if found.name in LIBRARIES
        },
        engines=figures,
    )


def _engines(
    given: Namespace, base: Path, for_head: Sequence[Row], most_tokens: int, threads: int
) -> dict[str, Contender]:
    engines: dict[str, Contender] = {}
    if {"gptclf", "command"} & set(given.engines):
        for wanted in given.precision:
            name = "gptclf" if wanted == "auto" else f"gptclf-{wanted}"
            engines[name] = Ours(given.store, given.name, given.version, wanted)
    if peers := {name: kind for name, kind in PEERS.items() if name in given.engines}:
        model = Converted(base, given.cache)
        head, tokenizer = fitted_head(model, for_head, most_tokens), model.folder("tokenizer")
        for name, kind in peers.items():
            folder = model.folder(kind.form)
            if kind.precision == FLOAT:
                kind = kind._replace(precision=backend_for(CPU).training_precision)
            engines[name] = Theirs(kind, folder, tokenizer, most_tokens, head, threads)
    return engines
