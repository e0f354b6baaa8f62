"""The method `readout`: one token follows the text, and adapters act on that token alone.

Attention is causal, so that token changes nothing before it. Training therefore sends each text
through the frozen base once, keeps its keys and values, and then needs one token for each row.
The lower blocks have no adapters, so even that token passes through them only once.
Serving runs the text and that token together, in inference/multi_head.py.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Self

import torch
from torch import nn

from gptclf.classifiers.activations import Activations, Feature, Features, normalized
from gptclf.classifiers.base import FrozenBody
from gptclf.classifiers.lora import BlockLora
from gptclf.model.attention import OneToken
from gptclf.model.gpt import GPT
from gptclf.records.classifier import ClassifierSpec


class Readout(FrozenBody):
    token: nn.Parameter

    def __init__(self, base: GPT, spec: ClassifierSpec) -> None:
        super().__init__(base, spec)
        start = spec.adapters_from
        self.needs = replace(
            self.needs, kv_depth=spec.depth, readout_at=start, readout_from=spec.readout_from
        )
        embedding = base.embed(torch.tensor(spec.readout_from, device=base.device))
        self.token = nn.Parameter(embedding, requires_grad=not start)
        for number, block in enumerate(base.blocks):
            self.adapters.append(
                BlockLora(block, spec.rank, () if number < start else spec.modules)
            )

    def known_at(self, depth: int) -> list[Feature]:
        return [*super().known_at(depth), ("readout", depth)] if depth else super().known_at(depth)

    def features(self, backbone: GPT, activations: Activations, depths: Sequence[int]) -> Features:
        """It has the token's state from the depth at which the adapters begin."""
        features = super().features(backbone, activations, depths)
        start, x = self.spec.adapters_from, activations.readout
        positions = activations.batch.lengths  # each token's is just after its text
        if not start:
            x = backbone.add_positions(self.token.expand(len(positions), -1), positions)
        attend = OneToken(activations.batch, activations.kv, self.dropout, start).attend
        layers = backbone.layers([lora() for lora in self.adapters])[start : max(depths)]
        states = chain([x], backbone.run(x, positions, attend, layers))
        for depth, state in enumerate(states, start):
            if depth in depths:
                features["readout", depth] = normalized(state)
        return features

    def for_inference(self, device: torch.device, dtype: torch.dtype) -> Self:
        self.adapters.to(adapter_dtype(dtype))
        return self.to(device)


def adapter_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the adapters beside a backbone whose matmuls are in `dtype`."""
    return torch.bfloat16 if dtype == torch.int8 else dtype
