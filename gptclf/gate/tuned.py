"""A tuned model, as question 1 runs it. It shares every tensor that it left as the base's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gptclf.backends.base import Adapter
from gptclf.classifiers.base import Classifier
from gptclf.classifiers.lora import LowRank
from gptclf.gate.generation_config import GreedyRules
from gptclf.inference.engine import frozen
from gptclf.inference.runner import ModelRunner
from gptclf.model.checkpoint import Base, hash_tensor
from gptclf.model.gpt import Adapters
from gptclf.records import hash_json


@dataclass(frozen=True)
class Tuned(Base):
    """Its adapters stay unmerged. Its hash is the base's if it changes nothing."""

    adapters: Sequence[Adapters]
    rules: GreedyRules | None = None

    @cached_property
    def hash(self) -> str:
        own = Base(self.model, self.tokenizer, self.files, self.tensor_hashes).hash
        return hash_json([own, self.rules.model_dump()]) if self.rules else own

    @classmethod
    def of(
        cls, base: Base, weights: Mapping[str, Tensor], adapters: Sequence[Adapters] = ()
    ) -> Tuned:
        """Only the `weights` that replace the base's and the adapters are hashed."""
        added = {
            f"adapters.{number}.{name}.{part}": tensor
            for number, block in enumerate(adapters)
            for name, adapter in block.items()
            if not _adds_nothing(adapter)
            for part, tensor in vars(adapter).items()
            if tensor is not None
        }
        hashes = {name: hash_tensor(tensor) for name, tensor in {**weights, **added}.items()}
        model = base.model.with_weights(weights)
        return cls(model, base.tokenizer, base.files, {**base.tensor_hashes, **hashes}, adapters)


def _adds_nothing(adapter: Adapter) -> bool:
    return type(adapter) is LowRank and not adapter.up.any() and bool(adapter.down.isfinite().all())


@torch.no_grad()
def tuned_base(base: Base, candidate: Classifier) -> Tuned:
    """Return the candidate's tuned body under the base's own vocabulary head."""
    return Tuned.of(base, *candidate.unmerged(base.model))


def runner_for(model: Base) -> ModelRunner:
    """Return one of its own, whose KV pool goes with it, because training needs the memory."""
    adapters = model.adapters if isinstance(model, Tuned) else ()
    return ModelRunner(frozen(model.model, torch.float32), adapters=adapters)
