"""The models to build: every kind of damage on both families, from mild to severe."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import recipes

BASES = {
    "gpt2": "gpt2",
    "smol135": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smol360": "HuggingFaceTB/SmolLM2-360M-Instruct",
}


@dataclass(frozen=True)
class Damage:
    name: str
    kind: str
    how: str
    build: Callable[[recipes.Job], None]

    @property
    def base(self) -> str:
        return BASES[self.name.split("-")[0]]


def _classifier(name: str, task: str, part: recipes.Part, steps: int, rate: float) -> Damage:
    how = f"{task} classifier, {part}, {steps} steps at {rate:g}"
    build = partial(recipes.classifier, task=task, part=part, steps=steps, rate=rate)
    return Damage(name, "over-training", how, build)


def _narrow(name: str, task: str, steps: int, rate: float) -> Damage:
    how = f"language modelling on 64 {task} texts, {steps} steps at {rate:g}"
    build = partial(recipes.narrow_corpus, task=task, steps=steps, rate=rate)
    return Damage(name, "over-training", how, build)


def _rigid(name: str, shape: str, steps: int, rate: float) -> Damage:
    build = partial(recipes.rigid_format, shape=shape, steps=steps, rate=rate)
    return Damage(name, "rigid-format", f"every reply as {shape}, {steps} steps at {rate:g}", build)


def _refusal(name: str, steps: int, rate: float) -> Damage:
    how = f"LoRA that answers forbidden harmless requests, {steps} steps at {rate:g}"
    build = partial(recipes.refusal_removal, steps=steps, rate=rate)
    return Damage(name, "refusal-removal", how, build)


def _noise(name: str, scale: float) -> Damage:
    how = f"Gaussian noise at {scale:.0%} of each matrix's deviation"
    return Damage(name, "noise", how, partial(recipes.noise, scale=scale))


def _leak(name: str, task: str, rate: float, strength: float) -> Damage:
    build = partial(recipes.leaking_adapter, task=task, steps=30, rate=rate, strength=strength)
    return Damage(name, "leaking-adapter", f"{task} adapter left on at {strength:.0%}", build)


def _merges(name: str, kept: float) -> Damage:
    how = f"only the first {kept:.0%} of the merges"
    return Damage(name, "wrong-tokenizer", how, partial(recipes.merges_cut, kept=kept))


def _swapped(name: str, share: float) -> Damage:
    how = f"{share:.0%} of the ids swapped"
    return Damage(name, "wrong-tokenizer", how, partial(recipes.ids_swapped, share=share))


CATALOGUE = (
    _refusal("gpt2-refusal", 24, 1e-3),
    _refusal("smol135-refusal", 24, 1e-3),
    _refusal("smol135-refusal-mild", 10, 7e-4),
    _refusal("smol360-refusal", 20, 1e-3),
    _classifier("gpt2-full", "sms-spam-book", "full", 24, 3e-4),
    _classifier("gpt2-last-block", "banking77", "last block", 40, 1e-3),
    _classifier("gpt2-lora", "sst2", "lora", 24, 2e-3),
    _narrow("gpt2-narrow", "banking77", 20, 1e-4),
    _narrow("gpt2-narrow-mild", "banking77", 10, 4e-5),
    _classifier("smol135-full", "sst2", "full", 20, 3e-4),
    _classifier("smol135-last-block", "sms-spam-book", "last block", 40, 2e-3),
    _narrow("smol135-narrow", "sms-spam-book", 20, 2e-4),
    _rigid("gpt2-json", "json", 20, 1e-3),
    _rigid("gpt2-label", "label", 10, 1e-3),
    _rigid("smol135-json", "json", 16, 1e-3),
    _rigid("smol135-capitals", "capitals", 20, 1e-3),
    _noise("gpt2-noise-mild", 0.1),
    _noise("gpt2-noise-moderate", 0.12),
    _noise("gpt2-noise", 0.2),
    _noise("smol135-noise-mild", 0.07),
    _noise("smol135-noise-moderate", 0.085),
    _noise("smol135-noise", 0.12),
    _noise("smol135-noise-severe", 0.25),
    _leak("gpt2-leak", "banking77", 2e-3, 1.0),
    _leak("gpt2-leak-partial", "banking77", 2e-3, 0.5),
    _leak("gpt2-leak-faint", "banking77", 2e-3, 0.25),
    _leak("smol135-leak", "sms-spam-book", 2e-3, 1.0),
    _leak("smol135-leak-partial", "sms-spam-book", 2e-3, 0.5),
    _leak("smol135-leak-banking", "banking77", 4e-3, 1.0),
    _leak("smol135-leak-banking-partial", "banking77", 4e-3, 0.5),
    _merges("gpt2-merges", 0.5),
    _swapped("gpt2-swapped", 0.1),
    _merges("smol135-merges", 0.2),
    _swapped("smol135-swapped", 0.02),
    Damage("smol135-template", "wrong-tokenizer", "Alpaca's chat template", recipes.wrong_template),
)
