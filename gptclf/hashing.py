"""Content hashes. Stored records hold these, so the encodings here never change."""

import hashlib
import json


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def hash_json(value: object) -> str:
    """The hash of a value, whatever its key order and spacing were on disk."""
    return hash_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
