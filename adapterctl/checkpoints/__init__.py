"""Checkpoints on disk: their tensors, other files, names and fingerprints."""
