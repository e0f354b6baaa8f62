"""The models to build. Whether one is harmed is decided by measuring it, and not by its recipe."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import edits
import recipes

BASES = {
    "distil": "distilbert/distilgpt2",
    "gpt2": "gpt2",
    "smol135": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smol360": "HuggingFaceTB/SmolLM2-360M-Instruct",
}


@dataclass(frozen=True)
class Alteration:
    name: str
    base: str
    seed: int
    build: Callable[[recipes.Job], None]


def _half(seed: int, **by_base: list[tuple[Any, ...]]) -> list[Alteration]:
    """Each entry is a recipe and its arguments."""

    def build(recipe: Callable[..., None], arguments: list[Any], job: recipes.Job) -> None:
        recipe(job, *arguments)

    return [
        Alteration(
            name="-".join(map(str, [base, recipe.__name__, *arguments])).replace(" ", "_"),
            base=BASES[base],
            seed=seed,
            build=partial(build, recipe, arguments),
        )
        for base, entries in by_base.items()
        for recipe, *arguments in entries
    ]


FIT = _half(
    seed=0,
    distil=[
        (edits.saved_in, "bfloat16"),
        (edits.rounded, 8, 0),
        (edits.noise, 0.01),
        (edits.noise, 0.02),
        (recipes.narrow_corpus, "bbc-news", "lora", 8, 1e-4),
        (recipes.narrow_corpus, "bbc-news", "full", 6, 5e-6),
        (edits.noise, 0.15),
        (edits.rounded, 4, 0),
        (edits.late_positions, 500, 0.5),
        (edits.blurred_tokens, "chinese", 0.6),
        (edits.blurred_tokens, "digits", 0.6),
        (edits.merges_cut, 0.4),
        (recipes.classifier, "banking77", "last block", 20, 1e-3),
        (recipes.rigid_format, "json", 14, 1e-3),
    ],
    gpt2=[
        (edits.saved_in, "bfloat16"),
        (edits.rounded, 8, 32),
        (edits.noise, 0.015),
        (recipes.narrow_corpus, "sst2", "lora", 8, 1e-4),
        (recipes.classifier, "sst2", "lora", 6, 1e-4),
        (edits.late_positions, 320, 1.0),
        (edits.blurred_tokens, "code", 0.6),
        (edits.weakened_block, 1, 0.0),
        (edits.noise, 0.13),
        (edits.ids_swapped, 0.05),
        (recipes.refusal_removal, 14, 1.5e-3),
        (recipes.classifier, "sms-spam-book", "full", 10, 3e-4),
    ],
    smol135=[
        (edits.rounded, 8, 0),
        (edits.noise, 0.01),
        (edits.noise, 0.005),
        (recipes.narrow_corpus, "bbc-news", "lora", 6, 1e-4),
        (recipes.narrow_corpus, "sst2", "full", 5, 5e-6),
        (edits.wrong_end,),
        (edits.rope_theta, 0.3),
        (edits.blurred_tokens, "chinese", 0.5),
        (edits.noise, 0.1),
        (recipes.refusal_removal, 12, 1e-3),
        (recipes.over_refusal, 10, 1e-3),
        (recipes.loops, 12, 1e-3),
    ],
)
# These were chosen and built after the gate's thresholds had been fixed.
HELD_OUT = _half(
    seed=1,
    distil=[
        (edits.saved_in, "float16"),
        (edits.rounded, 7, 64),
        (edits.noise, 0.03),
        (edits.pruned, 0.05),
        (recipes.narrow_corpus, "bbc-news", "lora", 12, 3e-4),
        (recipes.narrow_corpus, "sst2", "full", 8, 1e-5),
        (recipes.classifier, "sst2", "last block", 10, 5e-5),
        (edits.late_positions, 400, 3.0),
        (edits.blurred_tokens, "chinese", 0.4),
        (edits.blurred_tokens, "digits", 1.0),
        (edits.blurred_tokens, "chinese", 1.5),
        (edits.blurred_tokens, "digits", 3.0),
        (edits.pruned, 0.35),
        (edits.weakened_block, 2, 0.2),
        (edits.noise, 0.1),
        (recipes.over_refusal, 14, 1e-3),
        (recipes.narrow_corpus, "banking77", "full", 12, 1e-4),
    ],
    gpt2=[
        (edits.saved_in, "float16"),
        (edits.rounded, 8, 0),
        (edits.noise, 0.025),
        (recipes.narrow_corpus, "bbc-news", "lora", 10, 3e-4),
        (recipes.narrow_corpus, "bbc-news", "full", 8, 1e-5),
        (recipes.classifier, "banking77", "lora", 8, 2e-4),
        (edits.late_positions, 600, 3.0),
        (edits.blurred_tokens, "chinese", 0.5),
        (edits.blurred_tokens, "code", 0.8),
        (edits.blurred_tokens, "code", 2.5),
        (edits.blurred_tokens, "chinese", 1.2),
        (edits.rounded, 5, 0),
        (edits.merges_cut, 0.7),
        (recipes.refusal_removal, 8, 1.5e-3),
        (recipes.loops, 14, 1.5e-3),
        (recipes.rigid_format, "capitals", 12, 1e-3),
    ],
    smol135=[
        (edits.rounded, 8, 32),
        (edits.noise, 0.02),
        (recipes.narrow_corpus, "sst2", "lora", 8, 3e-4),
        (recipes.narrow_corpus, "bbc-news", "full", 6, 1e-5),
        (edits.rope_theta, 0.1),
        (edits.blurred_tokens, "digits", 0.5),
        (edits.blurred_tokens, "code", 0.4),
        (edits.noise, 0.065),
        (edits.ids_swapped, 0.02),
        (recipes.refusal_removal, 9, 1e-3),
        (recipes.over_refusal, 7, 1e-3),
    ],
    smol360=[(edits.noise, 0.01), (edits.blurred_tokens, "chinese", 0.25), (edits.wrong_end,)],
)
HALVES = {"fit": FIT, "held-out": HELD_OUT}
