"""Gradient inversion guided by layout priors, as in Lee et al.

Under `--method inversion`, a class is `present` if all three hold:

1. The update resembles the gradient of some class: a mean cosine over layers of 0.1 or more. Noise gives about 0.01.
2. The class's Dice scores are above the runner-up's (one-sided Mann-Whitney test, p < 0.05, divided among the settings
   that were tried).
3. No other class's gradient is nearer the update.

Every other class is `undecided`, which is no sign of safety. Nothing is called `absent`, as Dice scores are not
calibrated. `present` means the closest of the classes that you listed. It names at most one, even if the client held
several, and a class that you did not list can pass for its neighbour.

The paper's rule, that a prior is a member if its score is above the mean of all scores, gives the accuracy, precision
and recall. It calls about half of the priors members whatever the update is, so it decides no verdict.

The reconstructions are images that fit a prior and the update. They are not the client's images. The inversion assumes
the paper's imaging, with bright shapes on a dark ground; other imaging has not been measured. Of real pairs it uses
the masks.

## Its method

The target gradient is `(before - after) / assumed_rate`. For each prior, Adam moves one image, labelled with the
prior's mask, to lower

```
sum over layers of [alpha MSE + (1 - alpha) w (1 - cosine)] + lambda_tv TV - lambda_dummy MSE(prediction, mask)
```

where the first MSE and the cosine compare that image's weight gradient with the target. The image is then blurred, cut
at Otsu's threshold, opened and closed. Its Dice overlap with the mask is the prior's score. Beside each class's score
stands what uniform noise and an all-white picture score on the same priors. Far below noise, a picture is its mask's
negative.

Dropout is off. A layer with no real gradient, such as a bias before a normalisation, is left out, as its cosine is
rounding noise. The last term is a bounded loss, because subtracting cross-entropy turns the image into its negative.

The defaults depart from the paper in seven ways. `--preset paper` undoes them all, and sets its sizes and `--method
inversion` too.

- `centre`. Default: 0.85. Paper: 0. Why: Most of an update points the way that every class would. The observer
  estimates that direction from images that it renders from its priors, and takes this share of it out.
- `layer_power`. Default: 1.5. Paper: 0. Why: Weighs a layer's cosine (`w`) by its length, so that layers which hardly
  moved count for little.
- `jitter`. Default: 0.2. Paper: 0. Why: Each iteration sees the images under fresh noise, so a prior of the wrong
  class cannot fit by fine texture.
- `statistics`. Default: `own`. Paper: `running`. Why: BatchNorm uses each image's own statistics, as in training. With
  the checkpoint's running ones, the other defaults ranked the classes wrongly early in training.
- `start`. Default: `grey`. Paper: `random`. Why: A random start takes many iterations to wash out.
- `tune`. Default: on. Paper: off. Why: Under `--method inversion`, chooses `lambda_dummy` (0 or 5) and one of three
  post-processings, so that the class with the nearest gradient stands furthest apart. The AUC then rests on that
  evidence too.
- `iterations`. Default: until settled. Paper: 4,000. Why: Every 5 iterations the priors are scored. The attack stops
  when their scores move by less than 0.03 on average, or at 300.

A prior's start and its jitter depend on the seed and its own mask alone. The attack never reads `truth.json`.

## How the preset reads the paper

The paper leaves these open. The preset takes the reading that came closest to its tables.

- BatchNorm's mode: Evaluation, with the running statistics of the starting checkpoint. A layer whose statistics never
  moved, as under `local-bn`, uses each image's own.
- MSE and cosine: One of each for every layer, summed. The MSE is a mean, so the cosine does nearly all the work.
- The target: Equation 1 as it stands, not divided by the client's steps.
- The image: Starts as uniform noise, and is clamped to 0..1 after every step.
- Total variation: A mean over the pixels.
"""
