"""Checkpoints as users save them."""
