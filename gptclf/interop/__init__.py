"""Hugging Face's and PEFT's formats: reading others' fine-tunes, and writing our classifiers."""
