"""Flower: a recorder of federations, and PPFLex as a strategy and a mod. Flower itself is optional."""
