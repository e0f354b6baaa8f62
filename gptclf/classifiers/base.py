"""What every classifier has, and the two kinds of method: the body stays frozen, or it is tuned.

A classifier holds only what it trains. It borrows the rest from the backbone, which is the base's
body in the precision that classification runs in.
"""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.classifiers.activations import Activations, Feature, Features, Needs
from gptclf.classifiers.early_exit import Exit
from gptclf.classifiers.ngrams import NgramHead
from gptclf.classifiers.novelty import Outlyingness
from gptclf.classifiers.tasks import Task, task_of
from gptclf.model.attention import Causal
from gptclf.model.batch import Tokens
from gptclf.model.gpt import GPT, Adapters, Layer, last
from gptclf.records.classifier import METHODS, ClassifierSpec

_DROPOUT = 0.1


class Classifier(nn.Module):
    """Its logits are the sum of its heads'.

    `out_head` reads one state for each text. Beside a frozen body, `pool_head` reads features of
    several depths, and `ngram_head` reads the tokens.
    """

    needs: Needs

    def __init__(self, base: GPT, spec: ClassifierSpec) -> None:
        super().__init__()
        self.spec, self.method, self.width = spec, METHODS[spec.method], base.config.width
        # The swap: where the base maps its width to the vocabulary, this maps it to the classes.
        self.out_head = _zeroed(nn.Linear(self.width, len(spec.labels)))
        self.pool_head = None
        if pooled := len(spec.mean_at) + len(spec.last_at):
            self.pool_head = _zeroed(nn.Linear(pooled * self.width, len(spec.labels)))
            self.pool_head.requires_grad_(False)  # it is fitted in one go, not by epochs
        self.ngram_head = None
        if spec.ngram_buckets:
            self.ngram_head = NgramHead(spec.ngram_buckets, len(spec.labels))
        self.exits = nn.ModuleDict()  # by depth
        self.outlyingness = Outlyingness(self.width, spec.novelty.rank) if spec.novelty else None

    @classmethod
    def depths_to_pool(cls, layers: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the depths at which `pool_head` reads the mean token and the last token."""
        return (), ()

    @property
    def task(self) -> Task:
        return task_of(self.spec)

    @property
    def dropout(self) -> float:
        return _DROPOUT if self.training else 0.0

    def state(self, backbone: GPT, activations: Activations) -> Tensor:
        """Return what `out_head` reads: [B, W], in fp32."""
        raise NotImplementedError

    def forward(self, backbone: GPT, activations: Activations) -> Tensor:
        """Return the logits of `out_head` alone, which is what the training loop trains."""
        logits: Tensor = self.out_head(F.dropout(self.state(backbone, activations), self.dropout))
        return logits

    def tuned_weights(self, base: GPT) -> dict[str, Tensor]:
        """Return the weights that a text's tokens meet in place of the base's, by its names."""
        return {}

    def unmerged(self, base: GPT) -> tuple[dict[str, Tensor], list[Adapters]]:
        """Return the same as weights that replace the base's, and adapters that add to them."""
        return self.tuned_weights(base), []

    def prepare_to_learn(self, texts: Sequence[Tokens]) -> None:
        """Add any weights that depend on the training texts."""

    def with_autocast(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Move to the device and multiply in `dtype`, with weights that stay fp32 and trainable."""
        return self.to(device)

    def for_inference(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Put the weights into the form that runs fastest. They can then no longer be saved."""
        return self.to(device)


class FrozenBody(Classifier):
    """No token of a text meets anything that it trains. So it cannot forget, and can share a pass.

    Training calls `forward` and `features`. Serving calls neither: `MultiHeadPass` computes the
    same `Features` for all classifiers at once, and gives them to `feature_logits`.
    """

    def __init__(self, base: GPT, spec: ClassifierSpec) -> None:
        super().__init__(base, spec)
        pooled: list[Feature] = [("mean", depth) for depth in spec.mean_at]
        pooled += [("last", depth) for depth in spec.last_at]
        self.needs = Needs(pooled=tuple(pooled))
        self.token: nn.Parameter | None = None  # one of its own, which follows the text
        self.adapters = nn.ModuleList()  # for that token
        for one in spec.exits:
            self.exits[str(one.depth)] = self.new_exit(one.depth, one.margin)

    @classmethod
    def depths_to_pool(cls, layers: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Words decide some tasks and meaning decides others, so no one depth is best."""
        return tuple(sorted({0, layers // 6, layers // 2, layers - 1})), (layers * 2 // 3,)

    def known_at(self, depth: int) -> list[Feature]:
        """List the features that an exit at this depth reads. At the end, the state is the last."""
        return [feature for feature in self.needs.pooled if feature[1] <= depth]

    def features(self, backbone: GPT, activations: Activations, depths: Sequence[int]) -> Features:
        """Return all that is known at these depths."""
        return dict(zip(self.needs.pooled, activations.pooled.split(self.width, 1), strict=True))

    def state(self, backbone: GPT, activations: Activations) -> Tensor:
        depth = self.spec.depth
        return self.features(backbone, activations, [depth])[self.known_at(depth)[-1]]

    def feature_logits(self, features: Features) -> Tensor:
        assert self.pool_head
        state = features[self.known_at(self.spec.depth)[-1]]
        pooled = torch.cat([features[feature] for feature in self.needs.pooled], 1)
        logits: Tensor = self.out_head(state) + self.pool_head(pooled)
        return logits

    def add_ngrams(self, logits: Tensor, texts: Sequence[Tokens]) -> Tensor:
        """Turn `feature_logits` into those of the whole classifier."""
        return logits + self.ngram_head(texts) if self.ngram_head else logits

    def new_exit(self, depth: int, margin: float) -> Exit:
        return Exit(len(self.known_at(depth)) * self.width, len(self.spec.labels), margin)

    def exit_input(self, features: Features, depth: int) -> Tensor:
        return torch.cat([features[feature] for feature in self.known_at(depth)], 1)


class TunedBody(Classifier):
    """A text's tokens meet trained weights, so it can forget. `out_head` reads the last token."""

    def body(
        self, backbone: GPT, activations: Activations
    ) -> tuple[Tensor, list[Layer], nn.Module]:
        """Return the hidden states where the tuned part begins, its layers, and the final norm."""
        raise NotImplementedError

    def state(self, backbone: GPT, activations: Activations) -> Tensor:
        return self.hidden_states(backbone, activations, activations.batch.last_rows)

    def hidden_states(
        self, backbone: GPT, activations: Activations, rows: Tensor | None = None
    ) -> Tensor:
        """Return what the vocabulary head would read, for these rows or else for all."""
        batch = activations.batch
        x, layers, final_norm = self.body(backbone, activations)
        x = last(backbone.run(x, batch.positions, Causal.of_batch(batch).attend, layers, rows))
        states: Tensor = final_norm(x)
        return states


def _zeroed(head: nn.Linear) -> nn.Linear:
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return head
