"""Safe output: `folders.py` writes a result whole or not at all, and the others decide what it may replace."""
