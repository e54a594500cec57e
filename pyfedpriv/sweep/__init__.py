"""Grids of experiments that resume, on this machine or on a Ray cluster."""
