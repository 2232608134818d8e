"""Checkpoints on disk: reading, writing, the two layouts and the manifest."""
