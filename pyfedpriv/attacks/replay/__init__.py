"""Property inference by shadow training: which classes an update was trained on, from whole rounds on known ones.

Gradients at the starting weights say little about a round of many steps. So the observer replays such rounds as a
client trains them, with `shadow/`. `replayer.py` chooses the recipe and how many rounds to run, and fits the method.
"""
