"""Turns a pretrained GPT into text classifiers and proves that the GPT still works."""

__version__ = "0.2.0"
