"""The federated loop, for FedAvg, FedLEx and PPFLex.

## Data

Without `--data`, a small set of made-up signs is used. Otherwise give one of these:

- An `.npz` file: `x_train` (count, height, width, 1 or 3; whole numbers in 0..255 or floats in 0..1) and `y_train`.
  Optionally `x_test`, `y_test` and `track_train`.
- Class folders: `CLASS/image`, or `train/CLASS/image` and `test/CLASS/image`.
- GTSRB: As its archives unpack, with `GT-final_test.csv` for the test labels; or Kaggle's copy.
- BTSC: `Training/` and `Testing/`.

`--validation 0.2` holds out that share of each class's tracks and scores on it, as does a data set with no test split.
A track is all frames of one physical sign, which are near copies.

Each client draws its mix of classes from Dirichlet(`--alpha`). By default all get the same number of images, give or
take one, so none is empty; a client whose class has run out fills up from the others.

The model is the paper's TwoCNN, or your `--model`, which takes images in 0..1 and returns a logit for each class.

## The paper's protocol

`train --preset paper` does what FedLEx's public code does, and other flags win over it. It has 20 clients at alpha 0.1
and 24 pixels, and 200 rounds of 4 clients with 5 epochs at batch 350. Adam's rate is 0.0003, times 0.99 a round, the
server's momentum is 0.9, and the exploration takes 150 epochs. It also sets these:

- `--head-start`: The explorers train the global model itself, one after another. The guidance is that model's squared
  change from its first weights. Each explorer sees the weights of the one before, so it is refused with `ppflex` or a
  defence.
- `--guide gradient`: The guidance multiplies the gradient, and not the step. Under SGD that is the same, and Adam all
  but undoes it.
- `--refresh`: Round 1 is unguided, and the guidance is rebuilt after every round.
- `--split paper`: Each client asks for its Dirichlet mix of an equal share, and gets less if a class is short. About
  half of the images go unused.
- `--keep 0.8`: Each client trains on that share of its images. The authors' clients hold out the rest.

With `--algorithm fedavg` or `ppflex`, the preset has no head start and no refresh. Add `--head-start` to give FedAvg
the same start. Points of a sweep that differ only in their rounds run their head start once.

The preset leaves out the public code's random flips and colour jitter, which change what a sign means, and its
one-epoch warm-up. The code's latest revision takes the guidance from a constant in place of the explorers' weights;
the preset follows the earlier ones.

## The label attacks

`labels` gives 120 clients 1 to 4 classes and 300 images each, and asks for each one's commonest class.

- **The forest** is the paper's attack: a random forest on the matrices. It needs clients whose class is known, and is
  scored by 5-fold cross-validation. The first fold is the 80/20 split.
- **The direct attack** needs none, and estimates each client's whole histogram from the last layer. Under SGD, the
  rows of the classes that a client lacks all move alike, and the others count by how far their biases moved. Under
  Adam all rows move about equally far. It then reads which columns moved most, since those follow the starting weights
  of the client's classes. Its error is the part of a client's images that is put in a wrong class.

Both also run on each thing that one PPFLex server sees: its shares of the matrices, its shares of the updates, the
opened guidance and the opened means. The server solves the opened guidance for each client's own by least squares, and
credits each client with the means that it took part in. For these views the forest gets the last layer and random
other entries, 65,536 in all.

## PPFLex

A client multiplies its values by its share of the samples, encodes them with 36 fractional bits in the ring 2^64, and
splits them in three. Each party gets one additive share, or under the replicated protocols two. Random bytes come from
OpenSSL, never from a seed. Buffers are averaged too. A mean of up to 10,000 clients is within 1e-7 of the float64
mean. Complex numbers, NaN, infinity or a magnitude of 2^26 or more are refused with the tensor's name.
"""
