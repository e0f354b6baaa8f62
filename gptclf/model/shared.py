"""One pass of texts through the base for any number of heads that leave it untouched.

Each readout token is one more row beside the texts', so the weights are read once for all. The pass
is cut into legs at the heads' early exits, and only unanswered texts go on to the next.
`frozen_pass` followed by `Untouched.answer` is its plain twin.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.model.device import adapter_precision, tuned, upload
from gptclf.model.exits import Pending, answer
from gptclf.model.frozen import Needs
from gptclf.model.gpt import GPT
from gptclf.model.graphs import Graphs
from gptclf.model.packing import Layout
from gptclf.model.riders import Factors, Riders, stack_adapters
from gptclf.model.rows import FEW_ROWS, Arranged, Rows, arrange
from gptclf.model.untouched import Readout, Untouched

Text = Pending[Untouched]


class _Found(NamedTuple):
    """At the end of a leg. All but `x` are normed, and have a row for each text."""

    x: Tensor
    states: Tensor  # of the readout tokens
    means: dict[int, Tensor]  # by depth
    lasts: dict[int, Tensor]


class SharedPass:
    """For these readout heads, and any linear ones."""

    def __init__(self, trunk: GPT, readouts: Sequence[Readout]) -> None:
        self.trunk = trunk
        self.places = WeakKeyDictionary({head: at for at, head in enumerate(readouts)})
        factors = stack_adapters(readouts, adapter_precision(trunk.products))
        self._leg = partial(_leg, trunk, factors)
        self._small_leg = Graphs(self._leg) if tuned(trunk.device) else self._leg

    def __call__(self, texts: Sequence[Text], whole: bool) -> None:
        """Answers them. If `whole`, they take no early exit."""
        trunk, device = self.trunk, self.trunk.device
        texts = sorted(texts, key=lambda text: (not isinstance(text.head, Readout), id(text.head)))
        heads = list(dict.fromkeys(text.head for text in texts))
        needs = Needs(
            mean_at=tuple(sorted({depth for head in heads for depth in head.spec.mean_at})),
            last_at=tuple(sorted({depth for head in heads for depth in head.spec.last_at})),
        )
        exits = set() if whole else {one.depth for head in heads for one in head.spec.exits}
        arranged = self._arrange(texts)
        tokens = [text.head.token[None] for text in texts if isinstance(text.head, Readout)]
        x = torch.cat([trunk.token_embedding(upload(arranged.tokens, device)), *tokens])
        x = trunk.place(x, arranged.rows.positions)
        means: dict[int, Tensor] = {}
        lasts: dict[int, Tensor] = {}
        for start, end in pairwise(sorted(exits | {0, trunk.shape.layers})):
            leg = self._small_leg if len(x) <= FEW_ROWS else self._leg
            x, states, more_means, more_lasts = leg(start, end, needs, x, arranged.rows)
            means, lasts = means | more_means, lasts | more_lasts
            for head, part in _by_head(texts):
                pooled = [means[depth][part] for depth in head.spec.mean_at if depth <= end]
                pooled += [lasts[depth][part] for depth in head.spec.last_at if depth <= end]
                state = [states[part]] if isinstance(head, Readout) else []
                if end == trunk.shape.layers:
                    answer(texts[part], head.logits((pooled + state)[-1], torch.cat(pooled, 1)))
                elif str(end) in head.exits:
                    answer(texts[part], *head.exits[str(end)](torch.cat(pooled + state, 1)))
            if not (kept := [at for at, text in enumerate(texts) if text.open]):
                return
            if len(kept) < len(texts):
                texts, earlier = [texts[at] for at in kept], arranged
                arranged, rows = self._arrange(texts), upload(kept, device)
                x = x[upload(arranged.taken_from(earlier, kept), device)]
                means, lasts = ({d: t[rows] for d, t in own.items()} for own in (means, lasts))

    def _arrange(self, texts: Sequence[Text]) -> Arranged:
        owners = [self.places[text.head] for text in texts if isinstance(text.head, Readout)]
        return arrange([text.tokens for text in texts], owners, self.trunk.device)


def _by_head(texts: Sequence[Text]) -> Iterator[tuple[Untouched, slice]]:
    start = 0
    for head, own in groupby(text.head for text in texts):
        yield head, slice(start, start := start + len(list(own)))


def _leg(
    trunk: GPT,
    factors: Sequence[Factors],
    start: int,
    end: int,
    needs: Needs,
    x: Tensor,
    rows: Rows,
) -> _Found:
    """From one depth to another. After the last block, only the rows that are read remain."""
    layout, rotation = Layout(rows.grid, rows.lengths, len(x)), trunk.rotation(rows.positions)
    riders = Riders(rows.owners, rows.only, fixed_order=trunk.products == torch.int8)
    extra, ends = riders.last_rows, layout.last
    means, lasts = {}, {}

    def pool(depth: int) -> None:
        if depth in needs.mean_at:
            means[depth] = layout.mean(F.layer_norm(x, x.shape[1:]))
        if depth in needs.last_at:
            lasts[depth] = F.layer_norm(x[ends], x.shape[1:])

    if start == 0:
        pool(0)
    for depth in range(start, end):
        riders.factors = factors[depth] if extra else {}
        block, adapter = trunk.block(depth), riders if extra else None
        attended = rows.attend(*block.begin(x, rotation, adapter))
        if depth + 1 == trunk.shape.layers:
            ends = ends if depth + 1 in needs.last_at else ends[:0]
            x, attended = (torch.cat([t[ends], t[len(t) - extra :]]) for t in (x, attended))
            ends = torch.arange(len(ends), device=x.device)
        x = block.finish(x, attended, adapter)
        pool(depth + 1)
    return _Found(x, F.layer_norm(x[len(x) - extra :], x.shape[1:]), means, lasts)
