"""Rotary positions: their frequencies by a checkpoint's config, and the angles that follow."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

Frequencies = tuple[float, ...]  # in radians for each position, one for each pair of channels


def frequencies_of(
    rope: Mapping[str, Any], head_size: int, factors: str = "short_factor"
) -> Frequencies:
    """`rope` is transformers' `rope_parameters`. LongRoPE has two lists of `factors`."""
    kind, rotated = rope["rope_type"], int(head_size * rope["partial_rotary_factor"])
    found = [rope["rope_theta"] ** (-at / rotated) for at in range(0, rotated, 2)]
    if kind == "linear":
        found = [frequency / rope["factor"] for frequency in found]
    elif kind == "longrope":
        if len(rope[factors]) != len(found):
            raise ValueError(f"{factors} must have {len(found)} numbers")
        found = [frequency / factor for frequency, factor in zip(found, rope[factors], strict=True)]
    elif kind == "llama3":  # slow waves are stretched by `factor`, quick ones kept, others between
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        for at, frequency in enumerate(found):
            turns = rope["original_max_position_embeddings"] * frequency / math.tau
            kept = min(max((turns - low) / (high - low), 0), 1)
            found[at] *= kept + (1 - kept) / rope["factor"]
    elif kind not in ("default", "dynamic"):  # the latter differs only past the base's context
        raise ValueError(f"rope_type = {kind!r} is not supported")
    # They are rounded to fp32, so that the base's hash does not depend on a platform's last bit.
    return tuple(torch.tensor(found, dtype=torch.float32).tolist())


@cache
def on_device(frequencies: Frequencies, device: torch.device) -> Tensor:
    return torch.tensor(frequencies, device=device)


def rotation(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    """Return the cosines and sines [2, T, 1, channels] that `Backend.rotate` takes."""
    angles = (positions[:, None] * frequencies)[:, None]
    cos, sin = angles.cos(), angles.sin()
    both = torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])
    return both if scale == 1 else both * scale
