"""The main job, as plain functions that know nothing of Ray: prepare, fine-tune, gate, export."""
