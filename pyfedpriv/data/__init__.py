"""Layouts, masks and images."""
