"""Engines: the objective's loss and image gradient for a batch of priors, each treated as if it were alone."""
