"""Unmixing by an observer who knows the defence."""
