"""Shadow training: rounds on simulated clients whose data is known, from which a method learns to read a real update.

    Population -> shadow rounds -> features -> Method -> calibrate

A `Population` (in `data/`) draws each shadow client's samples. `rounds.py` trains them with the user's recipe or one
of `recipes.py`, `runner.py` does so for many, and `store.py` keeps the results on disk. `features.py` samples and
whitens an update, `regression.py` is our method and `method.py` a user's, and `solver.py` takes either one's features
to shares. `calibration.py` sets thresholds from the rounds that a fit did not see. Nothing here knows of chips.
"""
