"""What a checkpoint's generation config says about its greedy replies, where the base's differs."""

import math
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from gptclf.inference.sampling import penalize_repeats
from gptclf.model.batch import Tokens
from gptclf.model.checkpoint import read_json
from gptclf.records import Schema

# These change a greedy reply too, and the gate does not apply them.
_NOT_APPLIED = (
    "num_beams", "bad_words_ids", "sequence_bias", "begin_suppress_tokens", "stop_strings",
    "min_length", "forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty",
)  # fmt: skip
_NEUTRAL = {"num_beams": 1, "min_length": 0}


class GreedyRules(Schema):
    """Its fields have transformers' names and meanings."""

    repetition_penalty: float = Field(default=1, gt=0)
    no_repeat_ngram_size: int = Field(default=0, ge=0)
    min_new_tokens: int = Field(default=0, ge=0)
    suppress_tokens: list[int] = Field(default_factory=list)
    not_applied: list[str] = Field(default_factory=list)

    @classmethod
    def between(cls, base: Path, tuned: Path) -> GreedyRules:
        """A setting that both have is left out, since the baseline was recorded without it."""
        before, after = _settings(base), _settings(tuned)
        changed = {
            k: v for k, v in after.items() if v not in (None, before.get(k), _NEUTRAL.get(k))
        }
        own = {key: value for key, value in changed.items() if key in cls.model_fields}
        others = [key for key in _NOT_APPLIED if changed.get(key)]
        return cls.checked(own | {"not_applied": others}, f"the generation config in {tuned}")

    def applied(self, logits: Tensor, prompt: Tokens, reply: Tokens, ends: Tokens) -> Tensor:
        values, known = logits.numpy().copy(), [*prompt, *reply]
        penalize_repeats(values, set(known), self.repetition_penalty)
        banned = [*self.suppress_tokens, *(ends if len(reply) < self.min_new_tokens else ())]
        if size := self.no_repeat_ngram_size:
            latest = known[len(known) - size + 1 :]
            ends_at = range(size - 1, len(known))
            banned += [known[at] for at in ends_at if known[at - size + 1 : at] == latest]
        values[[token for token in banned if 0 <= token < len(values)]] = -math.inf
        return torch.from_numpy(values)


def configured_ends(folder: Path) -> set[int]:
    saved = _settings(folder)
    found = saved.get("eos_token_id", saved.get("text_config", {}).get("eos_token_id"))
    return {end for end in (found if isinstance(found, list) else [found]) if isinstance(end, int)}


def _settings(folder: Path) -> dict[str, Any]:
    file = folder / "generation_config.json"
    return read_json(file if file.is_file() else folder / "config.json")
