"""From evidence to verdicts and metrics: the `Observer` and its `Result`."""
