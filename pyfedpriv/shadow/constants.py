"""The tuned constants of shadow training, each with its reason. `benchmarks/lab_audit.py --split tune` set them."""

# How much is replayed
CLIENT_SIZE = 100
ROUNDS_BY_STEPS = ((40, 12), (150, 5), (500, 4))  # Up to so many steps, so many rounds a class for each of `batches`.
FEWEST_ROUNDS = 12  # For each class. With fewer, the folds say too little about the errors.
SETTLED = 0.06  # The error of the replays' own shares at which further rounds no longer change a verdict.
BUDGET = 3e12  # Operations spent on guessed recipes without being asked: a few minutes on two cores.
WORTH_WORKERS = 12  # Seconds of replaying that pay for starting a process on each core.
MOST_KEPT_BYTES = 4e6  # Of an update that is stored whole, for any method. Of a larger one, only our features are.
MOST_SIDE_BY_SIDE = 512  # Rounds that train at once on a GPU. Not tuned on a card.
ROW_COPIES = (
    6  # Of a copy's weights in memory: they, their gradient, the step, Adam's two moments and the rounded ones.
)

# The usual recipes
SHORT, LONG = 12, 100  # Steps. A longer round is replayed as a long one, since it leads to nearly the same weights.
BATCH = 8
RATES = {"SGD": (0.01, 0.6), "AdamW": (1e-3, 0.3)}  # The usual rate, and the deviation of its logarithm in replays.
RATE_GRID = 10  # Other rates are rounded to its powers, so that a federation's clients share their replays.
RATE_REACH = 1.3  # In such powers: no update is replayed that moved further above the usual, or twice as far below.
CLEARLY_BETTER = 1.3  # How much more like the update an unusual recipe must be. A few trials differ by chance.
LEAST_LIKENESS = 0.1  # Cosine with the nearest trial round. Noise has about 0.01.

# The regression
CHANNELS, MOST_ENTRIES = (32, 16, 8), 2**17  # A sketch has the most channels of each layer that keep it this small.
DAMPING = 0.03  # Of a layer's mean variance. From 0.01 to 0.1 the whitening did equally well.
COVARIANCE_DAMPING = 1e-4  # The same, before a logarithm. Set by `benchmarks/properties.py --split tune`.
RIDGE = 0.03  # Of a sketch's squared length. From 0.003 to 0.3 the shares hardly changed.
LEAST_DEVIATION = 0.1  # Of the median deviation. Entries that hardly vary are not trusted without limit.
LEAST_SIGNAL = 0.05  # Of what chance gives a layer. If none tells the classes apart, all then count alike.
LAYERS_BESIDE_COVARIANCES = 0.6  # Their weight. From 0.3 to 0.6 did best on GTSRB, and tiny models need the layers.
STATISTICS_WEIGHT = 2.0  # BatchNorm's statistics are few, and tell more than the weights after a long round.

# Calibration
INTERVAL = 0.90
LEAST_SHARE = 0.10  # `absent` means a share below this.
LEAST_PRESENT = 0.15  # Imaging that is fitted only roughly can move about 0.1 to a neighbour.
MOST_ABSENT = 0.5  # Where a share of 0.10 would not show, `absent` states a larger one, up to this.
MARGIN = 0.09  # A real client differs from all replays in ways that their own errors do not show.
LEAD = (0.1, 0.13)  # Bounds on the lead that tells a listed class. A greater one would cost listed classes too.
NEIGHBOURS = 5  # The replays most like an update, by which its likeness is judged.
LEAST_AGREEMENT = 0.15  # An update's likeness to them over a replay's own. Noise has 0, and real clients 0.25 or more.
LEAST_CLASSIFIER_AGREEMENT = 0.05  # Its clients hold other labels than any replay, and may have as little as 0.09.
UPHILL = (0.25, 1.2)  # An update looks swapped if its negative agrees this well, and this many times better than it.
