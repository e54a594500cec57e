"""Trying defences on a federation: what each stops, and what it costs."""
