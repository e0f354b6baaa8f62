"""The peers' network: a transformers sequence classifier up to its head."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoConfig, AutoModel
from transformers.integrations.sdpa_attention import repeat_kv
from transformers.utils.logging import disable_progress_bar

from inference.peers import Array, Batch, Runtime


def _causal(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: object, **named: Any
) -> tuple[Tensor, None]:
    """SDPA with no mask: padding comes after the text, so causal attention already hides it.

    transformers' own builds a mask when it is traced or compiled, which rules out faster kernels.
    """
    assert (named.get("sliding_window") or query.shape[2]) >= query.shape[2], "it has no window"
    groups = getattr(module, "num_key_value_groups", 1)
    # The converters want as many keys as queries.
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        key, value, groups = repeat_kv(key, groups), repeat_kv(value, groups), 1
    mixed = scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=named.get("scaling"), enable_gqa=groups > 1
    )
    return mixed.transpose(1, 2).contiguous(), None


AttentionInterface.register("causal", _causal)


class Body(nn.Module):
    """The head is applied outside, so that one conversion serves every task."""

    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        super().__init__()
        disable_progress_bar()
        config = AutoConfig.from_pretrained(folder, use_cache=False)
        if getattr(config, "activation_function", None) == "gelu_new":
            config.activation_function = "gelu_pytorch_tanh"  # the same function, as one kernel
        self.model = AutoModel.from_pretrained(
            folder, config=config, dtype=dtype, attn_implementation="causal"
        )
        self.requires_grad_(False).eval()

    def forward(self, ids: Tensor, last: Tensor) -> Tensor:
        hidden: Tensor = self.model(input_ids=ids).last_hidden_state
        return hidden.gather(1, last[:, None, None].expand(-1, 1, hidden.shape[2]))[:, 0]


class Transformers(Runtime):
    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
        self.device = device
        self.body: Any = Body(folder, dtype).to(device)

    @torch.inference_mode()
    def run(self, batches: Sequence[Batch]) -> list[Array]:
        # A copy, because a CUDA graph writes every result to the same memory.
        found = [
            self.body(*(torch.from_numpy(part).to(self.device) for part in batch)).to(
                torch.float32, copy=True
            )
            for batch in batches
        ]
        return [features.cpu().numpy() for features in found]
