"""The one place that knows what earlier releases wrote. Stored files are never rewritten."""

from typing import Any

from gptclf.records.gate import GateReport
from gptclf.records.version import Manifest, Plan

# A plan of format 1 holds every setting, given or not. The defaults of the rest were null.
_DEFAULTS = {
    "base": "gpt2",
    "method": "readout",
    "early_exit": True,
    "seed": 0,
    "device": "auto",
    "workers": 1,
    "cases": [],
    "on_forgetting": "block",
    "minimums": {},
    "inherit": True,
    "examples": True,
    "promote": True,
}


def upgrade(kind: type, record: Any, store: str) -> Any:
    """Bring the parsed JSON of a record up to date. `store` is the location that it came from."""
    if kind is Plan and record["format"] == 1:
        config = record.pop("config")
        given = {key: value for key, value in config.items() if value != _DEFAULTS.get(key)}
        if record.get("pinned"):  # no file was named for pinned rows that were inherited
            given.setdefault("pinned", f"{store}/pinned")
        record |= {"format": 2, "settings": given}
    elif kind is Manifest:
        training, evaluation = record["training"], record["evaluation"]
        # These two were once only words in the description of the device.
        on_cuda = training["device"].startswith("CUDA")
        training.setdefault("device_type", "cuda" if on_cuda else "cpu")
        training.setdefault("precision", "bf16" if "bf16" in training["device"] else "fp32")
        training["settings"].setdefault("early_exit", False)
        evaluation.setdefault("held_out", evaluation["test_unseen"])
    elif kind is GateReport:
        record.setdefault("precisions", ["bf16", "fp32"])  # those that there were before int8
    return record
