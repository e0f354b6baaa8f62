"""Products in 8-bit integers, for classification on x86 CPUs that have VNNI.

Weights have a scale for each output, and inputs a scale and an offset for each token, so no token's
rounding depends on another's.
"""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_TRAILER = 8  # bytes after each quantized row: its scale and its offset, in fp32
_TYPICAL_ROWS = 64


class Int8Linear(nn.Module):
    """Takes and gives fp32. No gradient passes through it."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = torch.empty(0)  # callers take the dtype of inputs from it
        self.scales = weight.abs().amax(1).clamp(min=1e-12) / 127
        rounded = (weight / self.scales[:, None]).round_()
        # Zeros meet the trailer, so that quantized rows need no copy.
        padded = F.pad(rounded.to(torch.int8), (0, _TRAILER))
        self.packed = torch.ops.onednn.qlinear_prepack(padded, [_TYPICAL_ROWS, padded.shape[1]])
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        self.sums = rounded.sum(1) * self.scales
        self.bias = torch.zeros(len(weight)) if bias is None else bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        # One fused pass that finds each row's range and rounds to it: x = scale * byte + offset.
        rows = torch.ops.quantized.embedding_bag_byte_prepack.default(x)
        scale, offset = rows[:, -_TRAILER:].contiguous().view(torch.float32).chunk(2, 1)
        y: Tensor = torch.ops.onednn.qlinear_pointwise.default(
            rows, 1.0, 0, self.packed, self.scales, self.zeros, None, 1.0, 0, torch.float32,
            "none", [], "",
        )  # fmt: skip
        return torch.addcmul(self.bias, y, scale, out=y).addcmul_(offset, self.sums)


@cache
def has_int8() -> bool:
    """Without VNNI, oneDNN adds pairs of products in 16 bits, which overflow. So it is tried."""
    if not (torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()):
        return False
    x = torch.ones(1, 64).index_fill(1, torch.tensor(0), 0)
    return bool((Int8Linear(torch.ones(64, 64), None)(x) - 63).abs().max() < 0.01)
