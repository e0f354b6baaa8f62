"""The Serve application's entry point. config.yaml passes it the `args`."""

from gptclf.serving.app import build

__all__ = ["build"]
