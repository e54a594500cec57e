"""Membership inference: an update explained as a sum of what single candidate images would add to it.

With u the change that the client sent, and g_i the mean gradient of candidate i on the way from before to after,

    u = sum over i of (a_i g_i) + e

where a_i is about the same for all images that the client held, and 0 for the others. Gradients of similar images are
nearly parallel, so one of them alone says little. Fitting all together compares only what sets each apart.

`views.py` and `observing.py` find how the client's training would show each candidate to the model, and `waypoints.py`
at which weights. `gradients.py` takes the gradients there, and `regression.py` finds the amounts a and their scores.
"""
