"""The methods `last-block` and `full`, which train their own copies of the base's blocks."""

import copy
from collections.abc import Sequence
from typing import Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.backends import backend_for
from gptclf.classifiers.activations import Activations, Needs
from gptclf.classifiers.base import TunedBody
from gptclf.model.batch import Tokens
from gptclf.model.gpt import GPT, Block, Layer
from gptclf.records.classifier import ClassifierSpec


class LastBlock(TunedBody):
    """Tunes the final norm, and the blocks from `first` on."""

    def __init__(self, base: GPT, spec: ClassifierSpec, first: int | None = None) -> None:
        super().__init__(base, spec)
        first = spec.depth - 1 if first is None else first
        self.needs = Needs(hidden_at=first)
        copies = {str(n): copy.deepcopy(base.blocks[n]) for n in range(first, spec.depth)}
        self.blocks = nn.ModuleDict(copies).float().requires_grad_(True)
        self.final_norm = copy.deepcopy(base.final_norm).requires_grad_(True)

    def body(
        self, backbone: GPT, activations: Activations
    ) -> tuple[Tensor, list[Layer], nn.Module]:
        layers = [Layer(int(n), cast(Block, block), {}) for n, block in self.blocks.items()]
        return activations.hidden, layers, self.final_norm

    def tuned_weights(self, base: GPT) -> dict[str, Tensor]:
        weights = self.blocks.state_dict(prefix="blocks.")
        weights |= self.final_norm.state_dict(prefix="final_norm.")
        return {name: tensor.to(base.device) for name, tensor in weights.items()}

    def with_autocast(self, device: torch.device, dtype: torch.dtype) -> Self:
        backend_for(device).autocast(self.blocks, dtype)
        return self.to(device)

    def for_inference(self, device: torch.device, dtype: torch.dtype) -> Self:
        backend_for(device).freeze(self.blocks, dtype)
        return self.to(device)


class Full(LastBlock):
    """Tunes everything. Embeddings that no training text uses get no gradient, so are left out."""

    token_ids: Tensor  # ascending

    def __init__(self, base: GPT, spec: ClassifierSpec) -> None:
        super().__init__(base, spec, first=0)
        self.register_buffer("token_ids", torch.arange(spec.tuned_tokens))
        self.token_shift = nn.Parameter(torch.zeros(spec.tuned_tokens, self.width))
        self.position_shift = None
        if base.config.learned_positions:
            positions = spec.encoding.max_tokens + 1
            self.position_shift = nn.Parameter(torch.zeros(positions, self.width))

    def prepare_to_learn(self, texts: Sequence[Tokens]) -> None:
        self.token_ids = torch.tensor(sorted({token for text in texts for token in text}))
        self.token_shift = nn.Parameter(torch.zeros(len(self.token_ids), self.width))
        self.spec = self.spec.model_copy(update={"tuned_tokens": len(self.token_ids)})

    def body(
        self, backbone: GPT, activations: Activations
    ) -> tuple[Tensor, list[Layer], nn.Module]:
        x, layers, final_norm = super().body(backbone, activations)
        tokens, positions = activations.batch.tokens, activations.batch.positions
        at = torch.searchsorted(self.token_ids, tokens).clamp(max=len(self.token_ids) - 1)
        is_tuned = self.token_ids[at] == tokens
        x = x + torch.where(is_tuned[:, None], F.embedding(at, self.token_shift), 0)
        if self.position_shift is not None:
            table = F.pad(self.position_shift, (0, 0, 0, 1))  # general instructions can be longer
            x = x + F.embedding(positions.clamp(max=len(table) - 1), table)
        return x, layers, final_norm

    def tuned_weights(self, base: GPT) -> dict[str, Tensor]:
        weights = super().tuned_weights(base)

        def shift(table: str, rows: Tensor, by: Tensor) -> None:
            own = base.get_parameter(table).to(torch.float32, copy=True)
            weights[table] = own.index_add_(0, rows.to(base.device), by.to(base.device))

        scale = base.config.embedding_scale
        shift("token_embedding.weight", self.token_ids, self.token_shift / scale)
        if (by := self.position_shift) is not None:
            shift("position_embedding.weight", torch.arange(len(by)), by)
        return weights
