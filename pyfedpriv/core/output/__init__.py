"""Stored files: how they are written whole, and what each holds.

Every JSON file has a `format`, which is 1. Keys may be added within a format, and a newer format is refused with a
message. Weights are safetensors, matched by name. `tests/promises/` has samples of each format.

## `private/`

Every picture that comes from your data is in a result's `private/`: real images, priors, candidates and
reconstructions. The rest of a report's folder has names, figures and plots, and can be forwarded. Where a result has a
folder for each client, round or point, each has its own `private/`. The masks that `cells` draws, a cover's pairs and
a model's weights are data themselves, and no reports.

## The cache

Shadow rounds and the winners of engines' races are kept in the system's folder for a user's caches, which on Linux is
`~/.cache/pyfedpriv`, or in the one that `PYFEDPRIV_CACHE` names. It holds no result, and may be deleted at any time.
Shadow rounds come from your priors, so only you can read them. The oldest make room past 4 GB.

Their key covers the checkpoint, the priors, the imaging, the defence, the seed, your code's files and pyfedpriv's own.
The first round is always trained anew and is part of the key too, so a change in anything else that your training
function reads is noticed. A function that gives another result each time under one seed gets no reuse.

## `attack` and `demo`

`report.html` is one page that needs no other file. `private/report.html` is the same page with pictures of the
reconstructions and of the learnt imaging. Where priors were inverted, `private/reconstructions.png` shows them beside
their reconstructions and binarised masks, and `scores.png` the scores' distributions. With several `--client`, each
gets a folder `client-K/`. `result.json` holds the keys below. Those of a method that did not run are null or empty.

- `classes`: For each class: `verdict`, and whether it is `cleared`, as a gate needs. From unmixing: `share`, its
  nominal 90% `interval`, the thresholds `present_above` and `absent_below`, and the share that `absent_means`; the
  `deviation` that `present_above` rests on, and its `lowest_threshold`. The kind of its `priors`. From the inversion:
  `score` (its mean Dice), `trivial_scores` (the same of `noise` and of an all-`white` picture) and `resemblance` (of
  its gradient to the update).
- `summary`, `next_step`, `warnings`: The verdict and its reason in a sentence, what to do next, and what limits it.
- `layouts`: From shadow rounds: the update's `fill` (0 to 1), `line_width` and `pitch` in pixels, and `line_width_nm`
  and `pitch_nm` if all priors record one scale. Each class has its own priors' too.
- `nearest`, `layer`: Where none of the classes is present: the closest one, and the layer if that is clear.
- `like_its_cover`: Whether the update declares cover, fits, and has no class that stands out.
- `unmixing`: What was `fitted`; the `weight` of each kind of `evidence`, and its `misfit`, which is its residual over
  a simulated update's; the number of `replays`, any `guessed_recipe`, and the share of held-out variance that the
  learnt imaging has (`imaging_explained`); the share of `other` pictures; any `objection` to trusting the shares; the
  `residual` part of the update; the client's `steps`, if BatchNorm tells; and the `distance` that the weights moved,
  over their length; the declared `defence`, and the `rounds` pooled against it; the `engine` that simulated, and the
  `engines_passed_over`.
- `priors`: For each inverted prior: `class`, `name` and `score`.
- `threshold`, `chosen`: The mean of all scores, and the `lambda_dummy`, `blur` and `morphology` that gave them.
- `held`, `metrics`: The classes that the client held, and `accuracy`, `precision`, `recall` and `auc` over this
  update's inverted priors. Null without the truth.
- `single_cells`: The `class`, the number of `rounds`, and its `cells` from the likeliest down, each with `name` and
  `weight`. With the truth, `cell_metrics` has `cell_auc` and `tpr_at_1_percent`.
- `update`, `checkpoints`, `date`: Its `round`, its `clients`, and whether it was `simulated`; the files that it was
  read from; the day of the audit.
- `method`, `engine`, `engines_passed_over`, `iterations`, `settings`: What ran. The engine is the inversion's.

With `--client all` or `--round all`, each update's files are in `round-NNNN/client-K/`, and `audits` in the top
`result.json` lists those folders. Its `classes` have the largest `share`, and a `verdict` that is `present` if it is
so anywhere; a class is `cleared` if it is so everywhere. Each of its `clients` has the classes that are `present`, its
`rounds` and their `pooled` result, each with every class's `share`, `present_above` and `verdict`. `false_alarms` says
how they were divided.

## `records`

It writes `report.html` and `result.json`. `private/report.html` also shows the most exposed images.

- `records`: For each candidate: its `name` (its file's stem), `score`, `folder` and `group`, and with `--members`
  whether it is a `member`.
- `groups`: From the largest `share` down, which is in 0..1, or null if the audit cannot tell: each one's `name`, mean
  `score`, and numbers of `candidates` and `members`.
- `metrics`: `auc`, `tpr_at_1_percent`, `tpr_at_0.1_percent`, the numbers of `members` and `others`, and 90%
  `intervals`, also of the two false-positive rates. Null without `--members`.
- `updates`: For each: `round`, `clients`, `checkpoints`, `defence`, the `optimiser` that it looks like, and the part
  that is `explained`.
- `warnings`, `settings`, `date`: What limits the result, and what ran.

## `recover`

`private/images/` and `private/masks/` hold `0.png` and so on, in one order, and `private/report.html` shows them.
`result.json` has the number `recovered`, the `verdict`, the `summary`, the `likeness` to the update, the restarts'
`agreement`, and the `round` that was assumed. `scores`, or without the truth those of a `shadow` update, are given
against the `truth` and against `others`: `correlation`, `psnr`, `ssim`, `patches`, and `dice` or a classifier's
`labels`.

## Priors A mask that `cells` draws has a PNG text chunk `nm_per_pixel`, which is `none` for a stretched cell. Tiles
have a file instead.

### A class of tiles

Beside its PNG masks lies `cells.safetensors`. `row` holds all cells side by side as packed bits, four times finer than
the tiles, and `widths` says where each ends. The metadata `cells` is JSON with the `format`, the cells' `names`, and a
tile's width in samples (`span`) and in `nanometres`. Without that file the tiles are plain masks, and their scale is
not searched.

## A run folder

- `manifest.json`: The built-in model's shape (null for your own), the image shape, the `interface` (loss, channels,
  normalisation and output), and each update's round, clients, defence and files, and DP-SGD's `privacy`.
- `round-NNNN/before.safetensors`, `client-K.safetensors`: The weights that a round started from, and those that each
  client sent.
- `round-NNNN/mean.safetensors`, `own/`: Under `secure`: the mean in place of those, and what each client knows
  besides, for `--participant`.
- `final.safetensors`: The trained model.
- `truth.json`: What each client held and how it trained. Deleting it removes the metrics and changes no verdict.

A run recorded from Flower has no `final.safetensors`, `truth.json`, image shape or interface. Its `nodes` give each
client's node, and a client that got other weights than the first has a `before-client-K.safetensors`.

Only the last round is kept, unless `--keep` asks for more: 200 rounds at the paper's scale take 74 GB.

## `cover`

`images/` and `masks/` hold PNGs numbered from `00000.png`, in random order. `result.json` has the pairs `covered`,
what to `keep`, the `classes`, the client's `own_pairs`, `own_layouts_kept` and `own_priors_left_out`, whether it was
`fitted_to_real_images`, any `warnings`, and what the cover still `gives_away`. `pixels.toml` lists the masks' values,
and `private/preview.png` shows real images above the first pairs.

## `defend`

The folder is a sweep's, with a point for each setting, and with `report.html`, `trade-off.png` and `result.json` in
place of the tables. That has the five `lines`, what was `not_tried`, the `summary`, the `action`, any `warnings`, the
`recommended` defence or null, and the lines that `apply` it. Each of its `questions` has a `recommended` defence, and
for all `defences` a `verdict` and the `strongest` attack. `alone` has the Dice of clients that train alone, `plain`
and with `cover`, on their `own` images and on those of `all`; `worth_federating` puts that in words. For each of the
result's `defences`:

- `verdict`, `ruins_model`, `diverged`: What was found.
- `attacks`, `strongest`: The `auc` across updates, with its `low` and `high` bounds, from that many `trials`.
- `many_rounds`, `images`: Under cover, the AUC for so many `clients` watched for so many `rounds`; and the AUC over
  single images. Older points lack these, and the next two rows.
- `dice_by_label`, `metric`, `at_home`: The Dice of each label; the figures of `--metric`; and for cover and the
  control, the same after the private rounds.
- `redrawn`: The `verdict` and `scores` of `recover` on one update.
- `by_clients`: Under `secure`, the attacks for each number of clients. `which` asks which client has the class.
- `verdicts`: Of the adapted attack's first `audits`, how many called the `right` class present, and how many a `wrong`
  one.
- `dice`, `trivial_dice`, `dice_of_all`: Of the model, and of marking every pixel, on the given clients' images; and of
  the model, with any clients that were drawn from the priors.
- `round_seconds`, `bytes`: For a round of all clients, and for one client's update.
- `privacy`: Under DP-SGD, `epsilon`, `delta` and what that `protects`. `train` writes the same.

## `train` and `labels`

`train` writes `model.safetensors` (a state dict), `accuracy.png` and `result.json`. Its `accuracy` is on the whole
split that `scored_on` names, and its `curve` on at most 2,000 of those images. `classes` gives the order of the
logits, and `images_processed` counts training and exploration. Until the training ends, the folder holds
`progress.safetensors`, from which the same command resumes, with a warning if another release began it. A segmenter
has `dice` in place of `accuracy`, and each client's `samples` in place of `classes`. With `--train`,
`images_processed` is null. `secret_noise` says whether a defence's random numbers came from the system in every round.
If not, `privacy` is null.

`labels` writes `result.json`. Each of its `views` has a `server`, a `view`, and the accuracies `forest` (5-fold),
`forest_80_20` and `direct`, and the direct attack's `histogram_error`. `histograms` has each client's `estimated` and
`held` shares. `accuracy` is the forest's on a FedLEx server, and `commonest_class` that of guessing. With `--before`
and `--after` it has the `histogram`, the `dominant` class and the `checkpoints`, and `accuracy` is null.

## `mpc coordinator`

It writes `model.safetensors` and `result.json`, whose `rounds` give each mean's `clients`, the tensors that were
`withheld` and, with `--data`, its `accuracy`, or without `classes` its `dice`. Round 0 is the guidance.
`openings.json` records what each round was opened over; keep it with the folder. Until the training ends there is also
`progress.safetensors`, which holds the last mean and what it started from too.

In `ledgers`, each server has a folder with a JSON file for each opening: its `start`, its `inputs`, the tensors that
`moved` and the BLAKE3 digest of its `mean`. A client under `dpsgd` has `NAME.json`, whose `spent` gives each update's
noise multiplier, sampling rate and steps. Both have a `format`.

## A sweep's folder

- `results.csv`: A row for each point: what sets it apart, its seed, its figures, the `release` that made it, its
  `point` key and any `error`.
- `summary.csv`: Means over seeds. A `_margin` column is half the width of the 95% interval. Rates and verdicts have a
  `_count` instead.
- `*.png`: A plot for each main figure; for `attack`, also `share.png`, and for `train`, `curves.png`.
- `points/KEY/`: The point's `result.json`, with its `release`, and pictures.
- `shared/`: Trained federations and head starts. Deleting them loses no result.
- `sweep.json`: The format.

For an `attack` job, `right` is 1 if a class that the client held was called present, and `wrong` if another was.
`noise_dice` and `white_dice` are what noise and an all-white picture score on the priors of `member_dice`.
`held_share` is the share found for the classes that it held. The columns by class need no truth: `verdict:CLASS`,
`score:CLASS`, and `share:CLASS` with its bounds `share_low:CLASS` and `share_high:CLASS`, and the threshold
`present_above:CLASS`. A `records` job has `auc`, `tpr_at_1_percent` and `tpr_at_0.1_percent`, each with its 90% bounds
in `_low` and `_high`, and `share:GROUP`. A `defend` job has the `verdict` on the class, the strongest attack's `auc`
with its 95% bounds `auc_low` and `auc_high`, and the `images_verdict`. `right_audits` and `wrong_audits` count among
the adapted attack's `audits`. Text that a spreadsheet would take for a formula gets a leading apostrophe.
"""
