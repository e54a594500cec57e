"""From evidence to verdicts.

## When every class is undecided

- The update raises the loss, as when before and after are swapped.
- It fits 5 times worse than simulated updates do, or is like none of the shadow rounds, as noise is.
- By gradients, more than 0.35 of it looks like other pictures than the priors.
- The weights moved by more than half of their length, and no such round could be replayed.
- It is of no listed class. Its `nearest` class is then given. If classes whose names share a layer, such as `metal`,
  have at least 0.75 of it against other layers, that `layer` is named.

Each class needs 8 distinct priors, and real pairs need 2 images. A simulation takes half, so it needs twice as many.

## Two ways of unmixing

How the observer unmixes depends on what it has:

- The recipe (`--train`), the imaging (`--imaging-from`), real pairs, or pieces of designs: By replay.
- Datasets or a method of its own, or the client has a defence of its own: By replay alone.
- Single cells or tiles: By gradients, which takes seconds. Replays follow if no class is present and the round was
  long, used Adam or fits badly, or if the priors are tiles.

`--replays 0` keeps to gradients. So do `--pool`, DP-SGD, and without `--train` any defence that changes entries. Where
replays leave a defended update or a secure mean undecided, gradients are tried too. Everything simulated depends on
the checkpoint and not on the update. Repeat `--client`, or keep one `Observer`, and further updates of that checkpoint
reuse it, unless they need other imaging or another guessed recipe. Classes are ordered by their masks, so their names
change no verdict.

## How many shadow rounds

Each class gets up to 120 rounds of up to 40 steps, 60 of up to 150, 25 of up to 500, or 16 longer ones, and
`--replays` sets another number. Three quarters are skipped if the rounds' own shares are already within 0.04. Without
`--train`, the recipe is 12 or 100 steps of SGD or AdamW, with or without flips and turns: the one whose trial rounds
are most like the update. It gets 3e12 operations, and is not replayed if 16 rounds a class would take more.

Classes that the rounds cannot tell apart, such as wires across and wires down where the training turns its images, are
never `present`. The summary names them together. Join them into one class.

## Real pairs

A class folder may hold `images/` and `masks/`, paired by name. Larger images are cut into pieces of `--size`; without
it, to the size of the run or of the other classes' masks. The pieces of one image stay in one fold, as do those of one
design where a class has several. Pieces that you cut yourself are kept together if they are named `IMAGE#NUMBER`.

Kinds may be mixed. Where only some classes have real images, those are also rendered from their masks, and the
regression learns to ignore the difference. A real class can still gain by its microscope, so the report warns of it.

## Datasets

- Each item is a pair. Its input is an image with the channels first: floats as the training function takes them,
  bytes, or a Pillow picture. Its target is a class number, or a mask of whole labels. All items have one size.
- Each item is read once, so leave random augmentation to the training function. Of more than 4,096 priors, runs from
  all over the dataset are read.
- Up to 32 neighbouring items count as one source and stay in one fold. Keep near copies, such as a video's frames,
  next to each other.
- Grey images in 0..1 with masks become real pairs, and all that is said of those holds.
- A classifier's update follows mostly the client's labels. So the audit also reads how the input channels of each
  layer vary together in it.
- Other datasets are audited by shadow rounds alone, and nothing is inverted. Each shadow client leans at random to
  some sources and labels. Its strangers are inputs with shuffled patches and channels and a reversed contrast.

## A whole run

- **False alarms** are controlled over the whole page. Half of `--false-alarms` is divided among the updates, and half
  among the clients' pooled rounds, so an audit of one update alone may find more. The thresholds are normal quantiles,
  and so far out in the tail they are an extrapolation from the simulated clients. The page's rate can fail
  between classes that are near twins, such as two sets of made-up cells from one generator.
- **Pooling** sets a class's mean share over a client's rounds against its mean threshold. Rounds share their errors,
  so the mean counts as no more precise than one round. Where a declared defence's noise hides every single round, the
  rounds are unmixed together, as with `--pool`. That simulates them again for each such client.
- **Cost.** The updates of one round share their simulations. Nothing is inverted unless you give `--method auto` or a
  setting of the inversion. `--method inversion` is refused, as it is not calibrated.
- **It resumes.** Repeat the command after an interruption. It starts afresh if a flag, an input file or pyfedpriv has
  changed.
"""
