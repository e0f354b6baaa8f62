"""The methods that tune the body, and so can forget. `out_head` reads the text's last token."""

import copy
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.model.adapter import Adapter
from gptclf.model.attention import OneToken, causal
from gptclf.model.classifier import Classifier
from gptclf.model.frozen import Frozen, Needs
from gptclf.model.gpt import GPT, Block
from gptclf.model.mixed import MixedPrecision
from gptclf.model.packing import Layout
from gptclf.model.spec import Spec


class Lora(Classifier):
    """Adapters on every token. They stay unmerged, so the trunk is still the shared one."""

    def __init__(self, base: GPT, spec: Spec) -> None:
        super().__init__(base, spec)
        self.needs = Needs(hidden_at=0)
        self.adapters = nn.ModuleList(Adapter(base.block(n), spec.rank) for n in range(spec.depth))

    def state(self, trunk: GPT, frozen: Frozen) -> Tensor:
        layers = [(trunk.block(n), adapter) for n, adapter in enumerate(self.adapters)]
        state: Tensor = trunk.final_norm(_last_token(trunk, frozen.hidden, frozen.layout, layers))
        return state

    def tuned_body(self, base: GPT) -> dict[str, Tensor]:
        return {
            f"blocks.{n}.{name}": weight
            for n, adapter in enumerate(self.adapters)
            if isinstance(adapter, Adapter)
            for name, weight in adapter.merged(base.block(n)).items()
        }


class LastBlock(Classifier):
    """Tunes its own copies of the final norm and of the blocks from `first` on."""

    def __init__(self, base: GPT, spec: Spec, first: int | None = None) -> None:
        super().__init__(base, spec)
        first = spec.depth - 1 if first is None else first
        self.needs = Needs(hidden_at=first)
        copies = {str(n): copy.deepcopy(base.block(n)) for n in range(first, spec.depth)}
        self.blocks = nn.ModuleDict(copies).requires_grad_(True)
        self.final_norm = copy.deepcopy(base.final_norm).requires_grad_(True)
        self._products: dict[torch.dtype, MixedPrecision] = {}

    def inputs(self, frozen: Frozen) -> Tensor:
        return frozen.hidden

    def state(self, trunk: GPT, frozen: Frozen) -> Tensor:
        products = self._products.setdefault(trunk.precision, MixedPrecision(trunk.precision))
        layers = [(block, products) for block in self.blocks.values() if isinstance(block, Block)]
        x = _last_token(trunk, self.inputs(frozen), frozen.layout, layers)
        state: Tensor = self.final_norm(x)
        return state

    def tuned_body(self, base: GPT) -> dict[str, Tensor]:
        state = self.blocks.state_dict(prefix="blocks.")
        state |= self.final_norm.state_dict(prefix="final_norm.")
        return {name: tensor.cpu() for name, tensor in state.items()}


class Full(LastBlock):
    """Tunes everything. Embeddings that no training text uses get no gradient, so are left out."""

    token_ids: Tensor

    def __init__(self, base: GPT, spec: Spec) -> None:
        super().__init__(base, spec, first=0)
        width = base.shape.width
        self.register_buffer("token_ids", torch.arange(spec.tuned_tokens))  # ascending
        self.token_shift = nn.Parameter(torch.zeros(spec.tuned_tokens, width))
        positions = 0 if base.shape.llama else spec.encoding.max_tokens + 1
        self.position_shift = nn.Parameter(torch.zeros(positions, width)) if positions else None

    def inputs(self, frozen: Frozen) -> Tensor:
        at = torch.searchsorted(self.token_ids, frozen.tokens).clamp(max=len(self.token_ids) - 1)
        tuned = self.token_ids[at] == frozen.tokens
        x = frozen.hidden + F.embedding(at, self.token_shift) * tuned[:, None]
        if self.position_shift is not None:
            x = x + F.embedding(frozen.layout.positions, self.position_shift)
        return x

    def tuned_body(self, base: GPT) -> dict[str, Tensor]:
        body = super().tuned_body(base)
        ids, shift = self.token_ids.cpu(), self.token_shift.cpu()
        body["token_embedding.weight"] = base.token_embedding.weight.index_add(0, ids, shift)
        if base.position_embedding and self.position_shift is not None:
            shift = self.position_shift.cpu()
            table = base.position_embedding.weight.index_add(0, torch.arange(len(shift)), shift)
            body["position_embedding.weight"] = table
        return body


def _last_token(
    trunk: GPT, x: Tensor, layout: Layout, layers: Sequence[tuple[Block, nn.Module | None]]
) -> Tensor:
    """[B, W]. In the last block, the other tokens stop at their keys and values."""
    rotation = trunk.rotation(layout.positions)
    for block, adapter in layers[:-1]:
        x = block(x, rotation, partial(causal, layout), adapter)
    block, adapter = layers[-1]
    q, kv = block.begin(x, rotation, adapter)
    attend = OneToken(layout.grid[:, :-1], layout.inside[:, 1:], kv[:, None], dropout=0)
    # Not x[last]: its gradient is summed in no fixed order where texts repeat.
    x, q, kv = (part.index_select(0, layout.last) for part in (x, q, kv))
    return block.finish(x, attend(0, q, kv), adapter)
