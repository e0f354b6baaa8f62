"""A step of decoding in fixed shapes, for CUDA graphs. `generation.step` is its plain twin."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from gptclf.model.attention import OneToken
from gptclf.model.device import upload
from gptclf.model.generation import Generation
from gptclf.model.gpt import GPT
from gptclf.model.graphs import Graphs, bucket

MOST_TOKENS = 2048  # in all the padded caches, since each graph keeps a copy of them


class Decoder:
    def __init__(self, model: GPT) -> None:
        self.model = model
        self._graphs = Graphs(partial(_one_token_each, model))

    @torch.inference_mode()
    def step(self, running: Sequence[Generation]) -> bool:
        """False, with nothing done, if one of them is still at its prompt or they are too long."""
        caches = [one.cache for one in running if one.tokens and one.cache is not None]
        count, width = bucket(len(running), 1), bucket(max(one.cached for one in running))
        if len(caches) < len(running) or count * width > MOST_TOKENS:
            return False
        kept = caches[0].new_zeros(count, width, *caches[0][:, :, :, 0].shape)
        for into, one, cache in zip(kept, running, caches, strict=False):
            into[: one.cached] = cache[:, :, :, : one.cached].movedim(3, 0)
        spare, device = [0] * (count - len(running)), self.model.device
        tokens = upload([one.tokens[-1] for one in running] + spare, device)
        positions = upload([one.cached for one in running] + spare, device)
        logits, added = self._graphs(tokens, positions, kept)
        for one, cache, row, kv in zip(running, caches, logits.cpu(), added, strict=False):
            cache[:, :, :, one.cached] = kv
            one.accept(row[None])
        return True


def _one_token_each(
    model: GPT, tokens: Tensor, positions: Tensor, kept: Tensor
) -> tuple[Tensor, Tensor]:
    """From `kept` [B, L, layers, 2, G, D], the logits and the tokens' own [B, layers, 2, G, D]."""
    count, width = kept.shape[:2]
    grid = torch.arange(count * width, device=kept.device).view(count, width)
    one_token = OneToken(grid, grid[:1] < positions[:, None], kept.flatten(0, 1), dropout=0)
    added = []

    def attend(layer: int, q: Tensor, kv: Tensor) -> Tensor:
        added.append(kv)
        return one_token(layer, q, kv)

    return model(tokens, positions, lambda layer: partial(attend, layer)), torch.stack(added, 1)
