"""Gradient inversion that redraws a client's own images, and their masks, from one update.

An update is a sum over images of J(image)' errors, where J is the Jacobian of the outputs in the weights, and the
errors are the loss's slopes in the outputs. `descent.py` looks for images and errors whose sum is like the update, in
the metric of `whitening.py`. The errors are free variables, so the loss plays no part, and `labels.py` reads the masks
off them afterwards. With masks as the variables, it took far longer. `steps.py` says where on the way between
the checkpoints each batch was taken, `slopes.py` runs the model, and `search.py` puts these together.
"""
