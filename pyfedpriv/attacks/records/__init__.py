"""Membership inference: an update explained as a sum of what single candidate images would add to it.

With u the change that the client sent, and g_i the mean gradient of candidate i on the way from before to after,

    u = sum over i of (a_i g_i) + e

where a_i is about the same for all images that the client held, and 0 for the others. Gradients of similar images are
nearly parallel, so one of them alone says little. Fitting all together compares only what sets each apart.

`views.py` and `observing.py` find how the client's training would show each candidate to the model, and `waypoints.py`
at which weights. `gradients.py` takes the gradients there, and `regression.py` finds the amounts a and their scores.

## Candidates

The observer needs each image with the label that the client would have used. Give at least 10, and better 100: the
scores compare similar images with one another. Of the client's other images, the more you include, the sharper all
scores get.

- A segmenter. Layout: `images/` and `masks/`. With groups: `GROUP/images/` and `GROUP/masks/`.
- A segmenter, with layouts but no images. Layout: Masks, which are rendered under the imaging that fits the update.
  With groups: `GROUP/*.png`.
- A classifier, grey or colour. Layout: `CLASS/*.png`. With groups: `CLASS/GROUP/*.png`.

- A group is whatever belongs together: a design, a die, a patient.
- `--size` cuts a segmenter's larger images into pieces, from the top left corner. Every piece is a candidate named
  `IMAGE#NUMBER`, counted row by row from 0, and must be cut as the client cut it to be found. A classifier's images
  are resized, to 32 pixels if their sizes differ.
- With a folder for each of the model's outputs, the classes count in order: numbers by value, and then names.
  Otherwise each folder's name must be its class's number. torchvision's `ImageFolder` sorts `10` before `2`, so pad
  such names with zeros before you train.

## The method

1. **Views.** With `--train`, the recipe runs on each candidate with a stand-in for the model, which notes up to 8
   different ways in which the image is normalised and augmented. A recipe that needs the real forward pass gets it,
   which is slower: one that uses Opacus, or that has the model compute its own loss.
2. **Waypoints.** Rounds are replayed on random candidates, and bent to end at the client's weights. Without `--train`
   they are one epoch of SGD or two of Adam, at a rate that moves the weights as far.
3. **Gradients.** Each candidate's is taken at 8 waypoints, in changing company, at up to 131,072 weights, from every
   layer. Under Adam they are divided by their root mean square. The losses of side heads are added with another weight
   at each waypoint, as the client's is unknown.
4. **The regression.** Each layer's rows and columns are whitened by how the gradients vary between waypoints, and by a
   declared defence's noise. Those variations are terms of the ridge regression too, for up to 200 candidates.
5. **Scores.** The amounts are fitted as two clusters, at 0 and at a common level, with each candidate's own error. The
   rounds' scores are added.
"""
