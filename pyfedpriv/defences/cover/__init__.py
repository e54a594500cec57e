"""Cover: training data that hides the client's class.

## Your own layouts among the priors

They are left out, under both strengths, and the most similar other prior takes the place of each. So the mixture stays
that of the other clients. A prior is yours if it lies anywhere in one of your masks, or is within a few pixels of one
of your pieces, also turned or mirrored. If you hold a fifth of a design's own pieces, or a fifth of yours are that
design's, all of it is left out, in every class. A class with nothing else is refused. Masks that were traced by hand,
or drawn at another scale, are not recognised: remove that design from the priors yourself. `simulate` uses its priors
as they are.

## How the images are drawn

`family.py` has the microscopes. The client's own is fitted to 32 small pieces of its pairs. Only its two greys, blur
and noise are kept, since the other traits depend on the layouts that the fit sees. They are moved once at random by
about a fifth. It then draws at most a sixteenth of the images, in the place of a random microscope that is like it.

The pairs have the size of the priors, or `--size`. Draw the priors at your images' scale: both are cut to that size,
and never resized. A folder gives about 2,000 pieces at most, and tensors set the size themselves. The cover's images
are 8-bit grey. Its masks are 0 and 255, or palette PNGs where the priors have several labels, and a client with more
labels than they have is refused. A client that has only masks gets a warning. Pairs are refused if neither the images'
brightness nor their edges follow the masks.

## Auditing a covered update

Declare it, with `attack --defence cover`, or `cover:keep=layouts`. Every class is then in the update, so finding
several would be no leak, and the audit calls a class `present` only if it stands out. It replays plain and covered
rounds, which takes twice as long, and has two tests:

1. Is the update more like the plain rounds of one class than like covered ones? That finds a client that trained on
   its own data after all.
2. Does a regression on the covered rounds tell which class their clients held?

An update that comes halfway to passing the first test is `undecided`, and fails a gate. No class is `absent`. The
shares in `result.json` need not be equal: late in a training, the class that is hardest to learn takes more of every
covered update. Where no round can be replayed, a class must pass its equal part by the usual threshold. One audit in
which nothing stands out does not show that the defence holds.

`cover:keep=pairs` is the naive way, which adds drawn images of the other classes to the real ones. `defend --defence
cover` tries it as a control, and never recommends it.
"""
