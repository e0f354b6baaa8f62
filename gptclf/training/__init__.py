"""One training loop for every method. It knows nothing of Ray."""
