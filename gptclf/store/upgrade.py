"""Brings the raw JSON of a record that an earlier release wrote to today's format."""

from typing import Any

# A plan of format 1 holds every setting, given or not. The defaults of the rest were null.
_DEFAULTS_OF_FORMAT_1 = {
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


def upgrade(kind: str, record: Any) -> Any:
    """`kind` is the name of the record's class. What is damaged is left for validation."""
    if not isinstance(record, dict):
        return record
    if kind == "Plan" and record.get("format") == 1 and isinstance(record.get("config"), dict):
        record = record | {"format": 2}
        record["settings"] = {
            key: value
            for key, value in record.pop("config").items()
            if value != _DEFAULTS_OF_FORMAT_1.get(key)
        }
    return record
