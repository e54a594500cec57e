"""What a client can do to protect its update.

Each defence is a subclass of `Defence`, and a `DefenceChain` runs several in order. A new built-in one joins `KINDS` in
`spec.py`. What is imported here loads without torch, since `--help` lists the defences.

What the client does under each `--defence`:

- `cover:keep=imaging`: Trains on cover in place of its own data.
- `noise:sigma=0.01,clip=1`: Shortens its whole update, buffers included, to the length `clip` if that is given, and
  adds Gaussian noise of deviation `sigma` to every value. Counters are not sent, and variances are kept from going
  below 0.
- `dpsgd:sigma=1,clip=1,delta=1e-5`: Trains with DP-SGD. It needs `pip install 'pyfedpriv[opacus]'`, and a model that
  writes to none of its own tensors as it runs, as BatchNorm and moving averages do.
- `topk:keep=0.01`: Sends only that share of its parameters' changes, the largest. Buffers are sent whole.
- `quantise:bits=8`: Rounds each parameter's changes up or down at random, to 2 to 16 bits. Buffers are sent whole.
- `local-bn`: Keeps BatchNorm's running statistics. A model is scored with statistics from the client's own training
  images; `train` scores and saves client 0's.
- `secure`: Sends secret shares, so the observer sees only the mean. In `train` this is `--algorithm ppflex`.

A frozen parameter is sent, and defended, only if it has moved. Join steps with `+`, as in `local-bn+noise:sigma=0.01`.
Cover and DP-SGD act first, `secure` last, and the others in the order written. `simulate` and `train` also join
repeated flags, and apply the defence to FedLEx's exploration too. In `defend` each flag is a setting of its own, and a
name alone tries several strengths.

BatchNorm's statistics move far more than the weights do. So they leak through noise that hides the weights, and take
up nearly all of a clipped update. With BatchNorm, combine `noise` with `local-bn`.

**Epsilon** comes from Opacus's RDP accountant, for the worst client, over every round and the exploration. It bounds
what the updates tell about one image. It does not hide which class a client holds, because all its images share that.
`train` draws every defence's random numbers from the system, so its weights have that guarantee. With `--seed` they
follow the seed, and it claims no epsilon. In `simulate`, `defend` and sweeps they always follow the seed, and epsilon
is what a real training would earn.

## On a real update

```python
sent = pyfedpriv.apply_defence("local-bn+noise:sigma=0.01,clip=0.1", model, before, after)
```

`before` and `after` are files, state dicts or lists of arrays, which are checked as by `read_update`. `sent` is a
state dict of the tensors that `after` has, in the model's order. What is not to be sent keeps its value from `before`.
Under `local-bn`, BatchNorm's statistics are those of a new layer, since `before` may hold your own too. The noise
comes from OpenSSL, and no seed repeats it. A deployment's clients apply a defence themselves.

## A defence of your own

Subclass `pyfedpriv.Defence`, as examples/own_defence.py does, and override any of its four hooks.

- `prepare_data(images, labels, priors, generator)`. Runs: Once for each client. `priors` is empty if none were given.
  Returns: The images and labels to train on.
- `wrap_training(train, generator)`. Runs: For each round of a client. `train(model, images, labels)` is its undefended
  training. Returns: The function to call in its place.
- `transform_update(change, generator)`. Runs: On each update. `change` is after less before, on the CPU, for the
  parameters and the buffers of floats. Counters are sent as they are. Returns: The change to send. A name that is left
  out is sent as no change.
- `aggregate(changes, weights, generator)`. Runs: On the server. The observer is that server, and has seen each update.
  Returns: The change of the global model.

Give it as `--defence FILE.py:Signs`, or in Python as `Signs()`, wherever a built-in one goes. `FILE.py:Signs+noise`
and `[Signs(), "noise"]` join it with others. A class in a file is made without arguments. An object is named by its
class and its numbers, as `object:Signs(flipped=0.1)`. One object serves all clients, so a hook must keep nothing
between calls.

- **The observer adapts.** Its shadow rounds run your hooks. `records` does not adapt, and `defend` counts your update
  as 32 bits a value.
- **Random numbers** come from `generator`, a `torch.Generator`. In a simulation they follow the seed. In
  `apply_defence`, and in `train` without `--seed`, torch's uniform and normal numbers come straight from OpenSSL. Its
  others, such as `randperm` and `bernoulli`, come from a Mersenne Twister with a secret state, which is not
  cryptographic.
- **A stored file never runs your code.** A run folder only names your defence, so give `--defence` again with `--run`.
- **Where it is refused.** `apply_defence` has only a finished update, and so refuses `prepare_data` and
  `wrap_training`. So does `dpsgd`, whose epsilon they would void. `secure` and `ppflex` only add shares, and refuse
  `aggregate`. A deployment takes only built-in defences, which leave no grid or gaps by which a secure mean could be
  split.
"""

from .chain import NONE, DefenceChain
from .hooks import Defence
from .spec import CHOICES, DefenceSpec, load_defence, parse_defence

__all__ = ["CHOICES", "NONE", "Defence", "DefenceChain", "DefenceSpec", "load_defence", "parse_defence"]
