"""The words and defaults that options offer. It imports nothing slow, because `--help` needs it."""

from typing import Literal, get_args

DEFAULT_BASE = "gpt2"
DEFAULT_STORE = "gptclf-store"
USUAL_MIX = 0.05
FORMATS = "CSV, TSV, JSON, JSONL, Parquet, xlsx, fastText, a folder for each class, s3://..., or -."

MethodName = Literal["readout", "few-shot", "linear", "last-block", "lora", "full"]
OnForgetting = Literal["block", "route"]
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["int8", "bf16", "fp32"]  # of a classifier's matmuls, the fastest first
Module = Literal["qkv", "attn_out", "mlp_in", "mlp_out"]  # a block's projections
MODULES: tuple[Module, ...] = get_args(Module)
