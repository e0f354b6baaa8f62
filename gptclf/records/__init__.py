"""Every stored schema, with their base and the hashes that stores hold. Nothing imports torch."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from mmap import mmap
from typing import Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from gptclf.errors import InputError

Content = bytes | mmap  # a large file's bytes need not all be in memory

ONE_OR_MANY = BeforeValidator(
    lambda value: [value] if isinstance(value, str) else value,
    json_schema_input_type=str | list[str],
)


class Schema(BaseModel):
    """A record is immutable, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def checked(cls, values: object, source: str) -> Self:
        """Validate what a user wrote; `source` says where they wrote it."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(f"{source}: {describe(error.errors())}") from None

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"


def describe(errors: Iterable[Mapping[str, Any]], limit: int = 5) -> str:
    """Put pydantic's errors on one line, without the values, which can be users' text."""
    lines = []
    for error in list(errors)[:limit]:
        place = ".".join(str(part) for part in error["loc"])
        message = "unknown key" if error["type"] == "extra_forbidden" else error["msg"]
        message = message.removeprefix("Value error, ")
        lines.append(f"{place}: {message}" if place else message)
    return "; ".join(lines)


def hash_bytes(content: Content) -> str:
    return hashlib.sha256(content).hexdigest()


def hash_json(value: object) -> str:
    """Hash a value, whatever its key order and spacing were on disk."""
    return hash_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
