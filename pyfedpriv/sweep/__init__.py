"""Sweeps: grids of experiments that resume.

The keys are the command's flags, with `_` for `-`; `lr`, `optimizer` and `defense` work too, and name the same points.
Paths start at the file's folder. `false` unsets a setting that can be left out. A real update comes from `run`, or
from `model` with `before` and `after` (or `difference`, or `gradient`). Only `size`, `defence` and the keys from
`loss` to `train` may then describe the clients. In an `attack` job, `client` may be a class's name, and `control =
"noise"` replaces the update by noise of the same length. A `records` job takes `before` and `after` as lists for
several rounds. A `defend` job takes one `defence` a point, and `clients` as a list. Its verdict can be `held` only if
the sweep also has the same point with no defence, as the control. The whole file is checked, and its inputs read,
before any work.

- Points that differ only in the attack train their federation once.
- A point is filed under a digest of its settings, its seed and the contents of its inputs, your own code and the pairs
  of `imaging_from` among them. So a changed file runs what changed and reuses the rest. The digest leaves out the
  device and pyfedpriv's release.
- Each point records its `release`: the version, and a digest of pyfedpriv's source. Points and trained federations of
  another release are reused with a warning. To run them again, give a new `--out`.
- A point that fails does not stop the others. Its error is in `results.csv`, the exit status is 1, and the next run
  tries it again. A point whose worker is killed is tried again at once.
- The sweep ends with a table, and CSV files and plots. Figures are means over seeds with Student's 95% intervals;
  rates and verdicts are counted, as in `2 of 3`. The table has the leading classes' verdicts and shares. A figure that
  has bounds of its own, as a share or an AUC does, is shown with their means, as in `0.690 (0.27 to 1.00)`.

## Data, libraries and several sweeps

With `--data DIR`, the paths of `priors`, `library`, `clients` and `data` start at DIR, less any leading `../`.

A table `[[cells]]` draws a folder of priors that is missing, as the command `cells` would. Its keys are `priors` (that
folder), `library`, `layers` (as in `["metal=67/20"]`), `boundary` and, if it is not 64, `size`. Several tables may add
to one folder. The priors are drawn for the run alone, so nothing is written beside your data.

A file that holds only `sweeps = ["first.toml", "second.toml"]` checks those files, and then runs each into a folder of
its name.

## Workers

By default there is one worker for each GPU, or without one for each core. `--workers` and `--threads` change that.

With `--ray HOST:PORT` the same file runs on a Ray cluster, one GPU for each point where there are any. Install the
same pyfedpriv with its `ray` extra on every node. Inputs, your code and results travel through Ray, so the nodes need
no shared disk. Run `sweep` on one of the nodes; if the cluster asks for Ray's token, it needs that too.

- A point whose worker is killed, as for memory, is tried twice in all.
- On a GPU each point gets a fresh worker.
- If no GPU is up but Ray's autoscaler reports that it may start one, points wait for it. `--workers` says how many to
  ask for. Otherwise the sweep says that it runs on CPUs, and `--device cuda` refuses.

This has been tested on two nodes on one machine. GPUs and autoscaling have been tested only on a mock of Ray.

## Your own training

In `attack` and `defend` jobs, `train = "FILE.py:FUNCTION"` makes the clients train with your function. `epochs`,
`rate`, `optimiser`, `batch_size`, `momentum`, `algorithm` and the defence `dpsgd` are refused beside it. To compare it
with the built-in training, give each a case. A `defend` job scores the model by itself, so if the function normalises
its images, also set `input_mean` and `input_std`.

The function is first tried on the CPU of the machine that runs `sweep`. Its file travels to the workers with the
Python files in and below its folder that it imports; other files that it reads do not. The pairs of `imaging_from`
travel too, up to 1 GB.

## An idea of your own

`defence = "FILE.py:CLASS"` names a defence of your own, and `method = "FILE.py:CLASS"` a `pyfedpriv.Method`. Their
files travel to the workers, and an edit runs the points that use them again. examples/own_ideas.toml compares one of
each with ours.

To change the inversion, `attack` and `sweep` take two kinds of `FILE.py:FUNCTION`:

- `term`, with `term_weight`. Function: `f(images, masks, logits)`, each of shape (priors, 1, height, width). Returns:
  A loss for each prior, which is added to ours. It runs on the batched engine, so it must not mix priors. An ignored
  pixel is -1 in `masks`.
- `attack`. Function: `f(task, update, masks)`. Returns: An image in 0..1 for each mask, which is scored as ours are.

examples/two_tones.py has one of each, and `examples/two_tones.toml` compares them with the built-in attack.
"""
