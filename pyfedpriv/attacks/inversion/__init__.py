"""Gradient inversion: reconstructing an image for each prior from an update."""
