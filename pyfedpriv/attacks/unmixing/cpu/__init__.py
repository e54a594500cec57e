"""Unmixing's layers on a CPU, in numba. The weights are shared and fixed, and images have their channels last.

Each kernel runs on one thread and releases Python's lock, so that every core can take a batch of its own.
"""
