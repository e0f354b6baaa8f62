"""Classifiers. Each holds only what it trains, and borrows the base's trunk for every call."""

import copy
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.model.adapter import Adapter
from gptclf.model.attention import Appended
from gptclf.model.frozen import Frozen, Needs
from gptclf.model.gpt import GPT, Block
from gptclf.model.spec import Spec

_DROPOUT = 0.1


class Classifier(nn.Module):
    """logits = out_head(one state for each text) + pool_head(frozen features of several depths)."""

    needs: Needs

    def __init__(self, base: GPT, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.body = nn.Module()  # tuned copies of the base's modules, under the base's names
        self.out_head = _zero_head(base.shape.width, len(spec.labels))
        pooled = base.shape.width * (len(spec.mean_at) + len(spec.last_at))
        self.pool_head = _zero_head(pooled, len(spec.labels)) if pooled else None
        if self.pool_head:
            self.pool_head.requires_grad_(False)  # it is fitted in one go, before the epochs

    def state(self, trunk: GPT, frozen: Frozen) -> Tensor:
        """[B, W], in fp32."""
        raise NotImplementedError

    def forward(self, trunk: GPT, frozen: Frozen) -> Tensor:
        """The logits of `out_head` alone."""
        logits: Tensor = self.out_head(F.dropout(self.state(trunk, frozen), self.dropout))
        return logits

    def probabilities(self, trunk: GPT, frozen: Frozen) -> Tensor:
        logits: Tensor = self(trunk, frozen)
        if self.pool_head:
            logits = logits + self.pool_head(frozen.pooled)
        return logits.softmax(1)

    @property
    def dropout(self) -> float:
        return _DROPOUT if self.training else 0.0


class Readout(Classifier):
    """A learned token follows the text. Adapters act on that token, and never on the text."""

    def __init__(self, base: GPT, spec: Spec) -> None:
        super().__init__(base, spec)
        self.needs = Needs(kv_depth=spec.depth, mean_at=spec.mean_at, last_at=spec.last_at)
        self.token = nn.Parameter(base.token_embedding.weight[spec.readout_from].clone())
        self.adapters = nn.ModuleList(Adapter(base.block(n), spec.rank) for n in range(spec.depth))

    def state(self, trunk: GPT, frozen: Frozen) -> Tensor:
        attend = Appended(frozen.starts, frozen.lengths, frozen.kv, self.dropout)
        x = self.token + trunk.position_embedding(frozen.lengths.to(trunk.device))
        for layer, adapter in enumerate(self.adapters):
            x = trunk.block(layer)(x, partial(attend, layer), adapter)
        return F.layer_norm(x, x.shape[1:])


class Linear(Classifier):
    """`out_head` reads the frozen last token, which is also the last of the pooled features."""

    def __init__(self, base: GPT, spec: Spec) -> None:
        super().__init__(base, spec)
        assert spec.last_at[-1] == spec.depth
        self.needs = Needs(mean_at=spec.mean_at, last_at=spec.last_at)

    def state(self, trunk: GPT, frozen: Frozen) -> Tensor:
        return frozen.pooled[:, -trunk.shape.width :]


class LastBlock(Classifier):
    """Tunes its own copies of the last block and the final norm."""

    def __init__(self, base: GPT, spec: Spec) -> None:
        super().__init__(base, spec)
        layer = spec.depth - 1
        self.needs = Needs(hidden_at=layer, mean_at=spec.mean_at, last_at=spec.last_at)
        self.body.blocks = nn.ModuleDict({str(layer): copy.deepcopy(base.block(layer))})
        self.body.final_norm = copy.deepcopy(base.final_norm)
        self.body.requires_grad_(True)

    def state(self, trunk: GPT, frozen: Frozen) -> Tensor:
        block = self.body.get_submodule(f"blocks.{self.spec.depth - 1}")
        assert isinstance(block, Block)
        lengths = frozen.lengths
        spans = zip(frozen.starts.tolist(), lengths.tolist(), strict=True)
        x = torch.cat([frozen.hidden[start : start + length] for start, length in spans])
        ends = lengths.cumsum(0)
        last = (ends - 1).to(x.device)
        with torch.autocast(x.device.type, torch.bfloat16, trunk.precision == torch.bfloat16):
            # Only the last token's output is read, so the others stop at their keys and values.
            q, kv = block.begin(x)
            attend = Appended(ends - lengths, lengths - 1, kv[:, None], self.dropout)
            x = block.finish(x[last], attend(0, q[last].float(), kv[last]))
        state: Tensor = self.body.get_submodule("final_norm")(x)
        return state


def swap_head(base: GPT, spec: Spec) -> Classifier:
    """The base with a new, untrained `out_head`. The base itself keeps its vocabulary head."""
    kinds: dict[str, type[Classifier]] = {
        "readout": Readout,
        "linear": Linear,
        "last-block": LastBlock,
    }
    return kinds[spec.method](base, spec)


def _zero_head(features: int, classes: int) -> nn.Linear:
    head = nn.Linear(features, classes)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return head
