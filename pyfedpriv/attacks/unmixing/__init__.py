"""Unmixing: an update explained as a mixture of updates simulated from each class of priors."""
