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
HALVES = {"fit": FIT}
