"""Every stored schema. Nothing here imports torch. docs/store.md describes the format."""
