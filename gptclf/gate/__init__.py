"""The regression suite, its baselines, and the decision on a candidate."""
