"""Inferring a client's labels from what a server sees of it."""
