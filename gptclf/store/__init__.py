"""Immutable versions, and the pointer that makes one of them live."""
