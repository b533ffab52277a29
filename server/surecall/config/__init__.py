"""Checkpoints, the model catalog and environment variables."""
