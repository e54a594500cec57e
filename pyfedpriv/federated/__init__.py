"""Local training, the federated loop and the run folder."""
