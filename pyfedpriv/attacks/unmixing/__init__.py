"""Unmixing: an update explained as a mixture of updates simulated from each class of priors.

With u the change that the client sent, and m_c the mean change that the images of class c cause,

    u = sum over c of (a_c m_c) + e,        a = (M' S^-1 M)^-1 M' S^-1 u,        share_c = a_c / sum(max(a, 0))

where the columns of M are the m_c. The error e has the covariance S: how images of one class differ, plus the noise
of a declared defence. `probe.py` and `bank.py` simulate the changes, `regression.py` finds the amounts a, and
`calibration.py` says which shares could arise by chance. `unmixer.py` runs these steps.

## The method

1. **Effects.** One backward pass gives each image's own part of a batch's gradient, at 16,384 sampled weights of the
   layers that the client moved, from 32 channels spread over each. With BatchNorm it also gives each image's part of
   the batch statistics. The client's are recovered by undoing the moving average. The first normalisation is left out,
   as it mostly sees brightness and contrast.
2. **The optimiser.** Under SGD a weight moves in proportion to its gradients, and under Adam all move about equally
   far. That slope tells them apart. For Adam, each class's gradients are divided by their root mean square. Rate,
   batch size and momentum only scale the sum, and weight decay gets a free term.
3. **The imaging.** A search over a grid finds the polarity, brightness, contrast, noise and blur (and the scale of
   tiles, and the greys of a label map) that leave the least unexplained. It tries ten images a class at each point.
   Brightness and contrast cover normalised input too. The paper's imaging is kept unless another fits 5% better.
4. **The regression.** About 200 images a class are drawn around that point (`--batches` times 40), and give `M` and
   `S`. One more class holds decoys: priors turned and bent until they are no layouts. Without it, random blobs pass
   for a mixture of all classes.
5. **Calibration.** Each class is dealt into up to four folds, which share no cell, design or image. Clients of 20 to
   50 images are simulated from one fold, and unmixed by a regression on the others. For each class, 400 hold none of
   it and 400 hold a share of 0.10, beside the other classes as they were found. The thresholds are normal quantiles of
   the shares found in them, with the false-alarm rate divided among the classes. None is below 0.15.
6. **The fit.** Real weights move during a round. So when an update leaves more unexplained than simulated ones do, the
   simulated errors are stretched by that ratio. Under Adam they are stretched by its root, and widened by 0.2. For
   tiles they are widened by 0.12, as a class at the wrong scale resembles its neighbour. The weights and the
   statistics count by the precision that this leaves them.

A found class's interval also reaches up to its part among the classes that were found, since a poor fit scatters some
of every share over the others. It is then widened by 0.04 at each end, which gave mixtures their nominal 90% on the
tuning seeds. Adam evens the shares out: a client's only class may show a share of 0.5, and a class with less than
about a third is not found.

An unlisted library borrows from several listed classes. The test adds the shares that go astray, with either sign, to
the excess of the residual, and its limit was set on clients whose library was left out.

## Single cells

`--single-cells CLASS` ranks that class's cells by how much of the update each explains. It is the same regression,
with every cell a class. It takes the weights midway through the round (at its start under Adam), renders each cell up
to 20 times, and keeps the 16,384 entries in which a pilot finds the cells to differ most. `--pool` averages over the
client's last rounds. The ranking is not calibrated, so it gives no verdicts, and it needs single cells as priors and
not tiles. `records` asks the same of any folder of masks, without priors, and of real images.
"""
