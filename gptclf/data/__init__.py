"""Labelled files, and their division into training, validation and test rows."""
