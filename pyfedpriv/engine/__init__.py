"""Runs many copies of one model, each with weights of its own. It knows nothing of attacks.

A copy is a prior of an inversion, a shadow client, or a batch whose per-sample gradients are wanted.

`tracing` records the calls that a model makes. `layers` recognises those that we have kernels for, and joins
neighbours. `passes` turns the layers into launches, forwards and backwards, and `torch_calls` runs whatever is left.
A `plan` holds those passes. It trains copies `side_by_side`, stands in for a model `under_autograd`, and gives
`per_sample` gradients. `race` chooses among ways to do one job, and `graphs` replays the winner on a GPU.
"""
