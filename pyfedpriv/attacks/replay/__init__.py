"""Unmixing by replay: an update explained by whole rounds of training, run on simulated clients of known classes.

Gradients at the starting weights say little about a round of many steps. So the observer trains as a client does, on
each class's priors, under imaging that changes from round to round. With X the sketches of those rounds, Y their known
shares and x the sketch of the update, ridge regression gives

    shares = (x X' + 1) (X X' + 1 + ridge I)^-1 Y

`clients.py` draws the data, `recipes.py` guesses the training where it is not given, and `rounds.py` runs it.
`sketches.py` keeps and whitens a part of each round, `regression.py` finds the shares, and `calibration.py` their
thresholds. `replayer.py` runs these steps.
"""
