"""From reconstructions to scores, verdicts and metrics."""
