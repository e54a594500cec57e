"""The five passes on a CPU, as one program of our own kernels.

`tracing` records the calls that a model makes. `layers` recognises those that we have kernels for, and joins
neighbours. `passes` turns the layers into launches, forwards and backwards, and `torch_calls` runs whatever is left.
"""
