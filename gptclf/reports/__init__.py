"""A gate report for people and for CI."""
