"""prepare, fine-tune, gate and promote, on Ray."""
