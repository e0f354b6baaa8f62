"""The method `readout`: one learned token follows the text, and adapters act on that token alone.

Attention is causal, so that token changes nothing before it. Training therefore sends each text
through the frozen base once, keeps its keys and values, and then needs one token for each row.
Serving runs the text and that token together, in inference/multi_head.py.
"""

from collections.abc import Sequence
from dataclasses import replace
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
        self.needs = replace(self.needs, kv_depth=spec.depth)
        self.token = nn.Parameter(base.embed(torch.tensor(spec.readout_from, device=base.device)))
        self.adapters.extend(BlockLora(block, spec) for block in base.blocks)

    def known_at(self, depth: int) -> list[Feature]:
        return [*super().known_at(depth), ("readout", depth)] if depth else super().known_at(depth)

    def features(self, backbone: GPT, activations: Activations, depths: Sequence[int]) -> Features:
        features = super().features(backbone, activations, depths)
        positions = activations.batch.lengths  # each token's is just after its text
        x = backbone.add_positions(self.token.expand(len(positions), -1), positions)
        attend = OneToken(activations.batch, activations.kv, self.dropout).attend
        layers = backbone.layers([lora() for lora in self.adapters])[: max(depths)]
        for depth, state in enumerate(backbone.run(x, positions, attend, layers), 1):
            if depth in depths:
                features["readout", depth] = normalized(state)
        return features

    def for_inference(self, device: torch.device, dtype: torch.dtype) -> Self:
        self.adapters.to(adapter_dtype(dtype))
        return self.to(device)


def adapter_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the adapters beside a backbone whose matmuls are in `dtype`."""
    return torch.bfloat16 if dtype == torch.int8 else dtype
