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
from gptclf.model.gpt import GPT, Block, Rotation
from gptclf.model.mixed import MixedPrecision
from gptclf.model.packing import Layout
from gptclf.model.spec import Spec

Layers = Sequence[tuple[Block, nn.Module | None]]  # blocks, each with its adapter


class Tuned(Classifier):
    def body(self, trunk: GPT, frozen: Frozen) -> tuple[Tensor, Layers, nn.Module]:
        """The residual [T, W] where the tuned part begins, the layers from there, and the norm."""
        raise NotImplementedError

    def state(self, trunk: GPT, frozen: Frozen) -> Tensor:
        """In the last block, the other tokens stop at their keys and values."""
        (x, layers, norm), layout = self.body(trunk, frozen), frozen.layout
        rotation = trunk.rotation(layout.positions)
        block, adapter = layers[-1]
        x = _through(layers[:-1], x, rotation, layout)
        q, kv = block.begin(x, rotation, adapter)
        attend = OneToken(layout.grid[:, :-1], layout.inside[:, 1:], kv[:, None], dropout=0)
        # Not x[last]: its gradient is summed in no fixed order where texts repeat.
        x, q, kv = (part.index_select(0, layout.last) for part in (x, q, kv))
        state: Tensor = norm(block.finish(x, attend(0, q, kv), adapter))
        return state

    def every_token(self, trunk: GPT, frozen: Frozen) -> Tensor:
        """[T, W]: what the vocabulary head would read."""
        (x, layers, norm), layout = self.body(trunk, frozen), frozen.layout
        states: Tensor = norm(_through(layers, x, trunk.rotation(layout.positions), layout))
        return states


class Lora(Tuned):
    """Adapters on every token. They stay unmerged, so the trunk is still the shared one."""

    def __init__(self, base: GPT, spec: Spec) -> None:
        super().__init__(base, spec)
        self.needs = Needs(hidden_at=0)
        self.adapters = nn.ModuleList(Adapter(base.block(n), spec) for n in range(spec.depth))

    def body(self, trunk: GPT, frozen: Frozen) -> tuple[Tensor, Layers, nn.Module]:
        layers = [(trunk.block(n), adapter) for n, adapter in enumerate(self.adapters)]
        return frozen.hidden, layers, trunk.final_norm

    def tuned_body(self, base: GPT) -> dict[str, Tensor]:
        return {
            f"blocks.{n}.{name}": weight
            for n, adapter in enumerate(self.adapters)
            if isinstance(adapter, Adapter)
            for name, weight in adapter.merged(base.block(n)).items()
        }


class LastBlock(Tuned):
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

    def body(self, trunk: GPT, frozen: Frozen) -> tuple[Tensor, Layers, nn.Module]:
        products = self._products.setdefault(trunk.precision, MixedPrecision(trunk.precision))
        layers = [(block, products) for block in self.blocks.values() if isinstance(block, Block)]
        return self.inputs(frozen), layers, self.final_norm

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
            table = F.pad(self.position_shift, (0, 0, 0, 1))  # general instructions can be longer
            x = x + F.embedding(frozen.layout.positions.clamp(max=len(table) - 1), table)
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


def _through(layers: Layers, x: Tensor, rotation: Rotation, layout: Layout) -> Tensor:
    for block, adapter in layers:
        x = block(x, rotation, partial(causal, layout), adapter)
    return x
