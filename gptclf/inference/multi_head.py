"""One pass of texts through the backbone, for any number of classifiers that leave it frozen.

Each readout token is one more row after the texts' rows, so the weights are read once for all. The
pass pauses at each early exit, and only the texts that are still unanswered go on.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary, proxy

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.backends import backend_for, upload
from gptclf.backends.base import as_mask
from gptclf.classifiers.activations import Feature, Features, normalized, pool
from gptclf.classifiers.base import FrozenBody
from gptclf.classifiers.early_exit import Exit
from gptclf.classifiers.lora import BlockLora
from gptclf.classifiers.readout import adapter_dtype
from gptclf.model.attention import Causal
from gptclf.model.batch import Batch, Path, Tokens, padded, share_prefixes
from gptclf.model.gpt import GPT


@dataclass(eq=False)
class Query[AnyClassifier]:
    """A text on its way through a classifier."""

    classifier: AnyClassifier
    tokens: Tokens
    may_exit: bool = True  # if not, the exits only note their outputs
    logits: Tensor | None = None  # so far, on the CPU
    distance: float | None = None  # from the training rows, if the classifier measures novelty
    remaining: float = 1.0  # the share of the answer that later blocks must still give
    exit_outputs: list[Tensor] = field(default_factory=list)

    def blend_in(self, logits: Tensor, share: float = 1.0) -> None:
        """Let these logits make up this share of what the answer still lacks."""
        if weight := self.remaining * share:
            logits = logits if weight == 1 else logits * weight
            self.logits = logits if self.logits is None else self.logits + logits
            self.remaining *= 1 - share


def measure_distances(queries: Sequence[Query[Any]], features: Features) -> None:
    """The queries are all for one classifier, and are measured at the first stop on their way."""
    classifier = queries[0].classifier
    if (scale := classifier.spec.novelty) and queries[0].distance is None:
        distances = classifier.outlyingness(features["mean", scale.depth]).tolist()
        for query, distance in zip(queries, distances, strict=True):
            query.distance = distance


def try_exit(queries: Sequence[Query[FrozenBody]], depth: int, features: Features) -> None:
    """Put the queries, which are all for one classifier, to its exit at this depth."""
    classifier = queries[0].classifier
    head, inputs = cast(Exit, classifier.exits[str(depth)]), classifier.exit_input(features, depth)
    logits, shares = head(inputs)
    for at, (query, row, share) in enumerate(
        zip(queries, logits.cpu(), shares.tolist(), strict=True)
    ):
        if query.may_exit:
            query.blend_in(row, share)
        else:
            query.exit_outputs.append(head.outputs(inputs[at : at + 1])[0].cpu())


class ReadoutAttention(NamedTuple):
    """A text attends together with its first readout token. Any further tokens attend by a mask."""

    causal: Causal
    further_rows: Tensor  # [F]
    distances: Tensor  # [F, T]: how far a row of its text lies before the token, or else -1

    def attend(self, layer: int, q: Tensor, kv: Tensor, window: int) -> Tensor:
        attended = self.causal.attend(layer, q, kv, window)
        if len(self.further_rows):
            queries = q[None, self.further_rows].transpose(1, 2)
            k, v = kv.permute(1, 2, 0, 3)[:, None]
            mask = as_mask(self.distances, window).to(q.dtype)
            further = backend_for(q.device).attention(queries, k, v, mask)
            attended[self.further_rows] = further[0].transpose(0, 1)
        return attended


@dataclass(slots=True)
class BatchedLora:
    """Several classifiers' adapters on one projection. Each acts on its own readout tokens."""

    down: Tensor  # [classifiers, inputs, rank]
    up: Tensor  # [classifiers, rank, outputs]
    rows: int  # the readout tokens, which are the batch's last rows
    multiply: Callable[[Tensor, Tensor, Tensor], Tensor]

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        y[-self.rows :].add_(self.multiply(x[-self.rows :].to(self.down.dtype), self.down, self.up))
        return y


class _Inputs(NamedTuple):
    """All that the layers need besides the hidden states. Only its shapes go into a CUDA graph."""

    batch: Batch
    attention: ReadoutAttention
    owners: Tensor  # for each readout token, its classifier's place in the stack of adapters
    only_owner: int | None  # that place, if they all have the same one


class MultiHeadPass:
    """It serves these classifiers, and any that have no readout token."""

    def __init__(self, backbone: GPT, dtype: torch.dtype, readouts: Sequence[FrozenBody]) -> None:
        self.backbone, self.dtype = backbone, dtype
        self.backend = backend_for(backbone.device)
        self.places = WeakKeyDictionary({one: place for place, one in enumerate(readouts)})
        blocks = zip(*(one.adapters for one in readouts), strict=True)
        self.stacks = [_stacked(loras, adapter_dtype(dtype)) for loras in blocks]
        # A cycle of references would keep a replaced version's adapters and graphs on the device.
        weak_self = cast(MultiHeadPass, proxy(self))
        self._graphed_run = self.backend.graphed(partial(MultiHeadPass._run, weak_self))

    def __call__(self, queries: Sequence[Query[FrozenBody]]) -> None:
        """Answer the queries."""
        backbone, layers = self.backbone, self.backbone.config.layers
        # Those with readout tokens come first, and each classifier's lie together.
        classifiers = list(dict.fromkeys(query.classifier for query in queries))
        order = {one: (one.token is None, at) for at, one in enumerate(classifiers)}
        queries = sorted(queries, key=lambda query: order[query.classifier])
        wanted = tuple(sorted({feature for one in classifiers for feature in one.needs.pooled}))
        exits = {one.depth for classifier in classifiers for one in classifier.spec.exits}

        inputs, paths = self._lay_out(queries)
        tokens = [q.classifier.token[None] for q in queries if q.classifier.token is not None]
        x = backbone.embed(inputs.batch.tokens[: len(inputs.batch.tokens) - len(tokens)])
        x = backbone.add_positions(torch.cat([x, *tokens]), inputs.batch.positions)
        features: Features = {}
        for start, stop in pairwise(sorted(exits | {0, layers})):
            small = len(x) <= self.backend.max_graphed_rows
            run = self._graphed_run if small and self._graphed_run else self._run
            x, new_features = run(x, inputs, start, stop, wanted)
            features |= new_features
            self._answer(queries, stop, features)
            staying = [at for at, query in enumerate(queries) if query.remaining]
            if not staying:
                return
            if len(staying) < len(queries):
                queries, old_paths = [queries[at] for at in staying], [paths[at] for at in staying]
                inputs, paths = self._lay_out(queries)
                x = x[upload(_old_rows(paths, old_paths, len(inputs.batch.tokens)), x.device)]
                rows = upload(staying, x.device)
                features = {key: value[rows] for key, value in features.items() if key in wanted}

    def _run(
        self, x: Tensor, inputs: _Inputs, start: int, stop: int, wanted: Sequence[Feature]
    ) -> tuple[Tensor, Features]:
        """Run the layers from one depth to another, and take the features on the way."""
        batch, readouts, backbone = inputs.batch, len(inputs.owners), self.backbone
        multiply = self.backend.batched_lora(inputs.owners, inputs.only_owner, self.dtype)
        adapters = [
            {name: BatchedLora(down, up, readouts, multiply) for name, (down, up) in stack.items()}
            for stack in (self.stacks if readouts else ())
        ]
        read = None
        if stop == backbone.config.layers:  # after which only last tokens and readouts are read
            last_rows = batch.last_rows if ("last", stop) in wanted else batch.last_rows[:0]
            read = torch.cat([last_rows, torch.arange(len(x) - readouts, len(x), device=x.device)])
        features = {} if start else pool(x, 0, batch, wanted)
        layers = backbone.layers(adapters)[start:stop]
        outputs = backbone.run(x, batch.positions, inputs.attention.attend, layers, read)
        for depth, x in enumerate(outputs, start + 1):
            if depth < backbone.config.layers:
                features |= pool(x, depth, batch, wanted)
            elif ("last", depth) in wanted:
                features["last", depth] = normalized(x[: len(batch.lengths)])
        features["readout", stop] = normalized(x[len(x) - readouts :])
        return x, features

    def _answer(self, queries: Sequence[Query[FrozenBody]], depth: int, features: Features) -> None:
        start = 0
        for classifier, group in groupby(queries, lambda query: query.classifier):
            own = list(group)
            rows = slice(start, start := start + len(own))
            known = {feature: features[feature][rows] for feature in classifier.known_at(depth)}
            if depth == classifier.spec.depth or str(depth) in classifier.exits:
                measure_distances(own, known)
            if depth == classifier.spec.depth:
                texts = [query.tokens for query in own]
                logits = classifier.add_ngrams(classifier.feature_logits(known), texts)
                for query, row in zip(own, logits.cpu(), strict=True):
                    query.blend_in(row)
            elif str(depth) in classifier.exits:
                try_exit(own, depth, known)

    def _lay_out(self, queries: Sequence[Query[FrozenBody]]) -> tuple[_Inputs, list[Path]]:
        """Place the texts' tokens, then some spare rows, and then the readout tokens.

        The paths that it returns end in the query's readout token, if it has one.
        """
        device = self.backbone.device
        tokens, positions, text_paths = share_prefixes([query.tokens for query in queries])
        owners = [self.places[q.classifier] for q in queries if q.classifier.token is not None]
        rows = self.backend.padded_rows(len(tokens) + len(owners))
        first_readout = rows - len(owners)
        tokens += [0] * (rows - len(tokens))
        positions += [0] * (first_readout - len(positions))
        positions += [len(path) for path in text_paths[: len(owners)]]

        paths, together, further = [], [], []
        first_owners: dict[int, int | None] = {}  # by a text's last row
        for at, path in enumerate(text_paths):
            owner = owners[at] if at < len(owners) else None
            paths.append(path if owner is None else [*path, first_readout + at])
            if first_owners.setdefault(path[-1], owner) == owner:
                together.append(paths[-1])
            elif owner is not None:
                further.append(paths[-1])
        distances = torch.full((len(further), rows), -1, dtype=torch.int32)
        if further:
            grid = torch.tensor(padded(further, max(map(len, further))))
            places = torch.tensor(positions, dtype=torch.int32)[grid]
            distances.scatter_(1, grid, places[:, -1:] - places)
        attention = ReadoutAttention(
            causal=Causal.of_paths(together, rows, device),
            further_rows=upload([path[-1] for path in further], device),
            distances=upload(distances, device),
        )
        longest = max(map(len, text_paths))
        if rows <= self.backend.max_graphed_rows:
            longest = self.backend.padded_rows(longest)
        batch = Batch.of(tokens, positions, text_paths, device, longest)
        only_owner = owners[0] if len(set(owners)) == 1 else None
        return _Inputs(batch, attention, upload(owners, device), only_owner), paths


def _old_rows(paths: Sequence[Path], old_paths: Sequence[Path], rows: int) -> list[int]:
    """Return where each row of a new layout lay in the old one."""
    old_rows = [0] * rows
    for path, old_path in zip(paths, old_paths, strict=True):
        for row, old_row in zip(path, old_path, strict=True):
            old_rows[row] = old_row
    return old_rows


def _stacked(loras: Sequence[BlockLora], dtype: torch.dtype) -> dict[str, tuple[Tensor, Tensor]]:
    """Stack one block's adapters by projection. Zeros make up for a lower rank or a missing one."""
    rank = max((len(up) for lora in loras for up in lora.up.values()), default=0)
    if len(loras) > 1:  # on CUDA, torch needs a C compiler for batched matmuls of rank 1
        rank = max(rank, 2)
    stacks = {}
    for name in {name for lora in loras for name in lora.down}:
        example = next(lora for lora in loras if name in lora.down)
        downs, ups = [], []
        for lora in loras:
            source = lora if name in lora.down else example
            down, up = source.down[name].detach(), source.up[name].detach()
            if missing := rank - len(up):
                down, up = F.pad(down, (0, missing)), F.pad(up, (0, 0, 0, missing))
            downs.append(down)
            ups.append(up if source is lora else torch.zeros_like(up))
        stacks[name] = _stack(downs).to(dtype), _stack(ups).to(dtype)
    return stacks


def _stack(tensors: list[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)  # one needs no copy
