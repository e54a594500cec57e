"""From masks to SEM images.

The paper renders its images with REFICS, whose equations we could not obtain. Ours are a stand-in with the same
parameters. For a mask `m` and a dwell time `t` in microseconds:

1. The mean grey level is `background + (foreground - background) blur(m)`, with a Gaussian beam of `beam_width`
   pixels.
2. It is multiplied by `Poisson(k) / k`, where `k = (100 / shot_noise)^2 t / 10`. This reads the shot noise as a
   percentage.
3. Gaussian noise of deviation `deviation sqrt(10 / t)` is added, and the result is rounded and clipped to 8 bits.

In a label map, label 1 is the foreground. Labels 2, 3, 4 and 5 lie 2, 1.5, 0.5 and 2.5 times as far from the
background, and higher ones repeat those.

With the paper's values the deviation is 25 grey levels on the background and 34 on the foreground. This plain model
renders simulated clients, and the priors of the inversion and of unmixing by gradients.

Shadow rounds use the fuller model of `microscope.py`, under the families of `families.py`, or what `learnt.py` learns
from a lab's pairs. None has been compared with real images of a chip.
"""
