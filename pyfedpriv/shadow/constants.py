"""The tuned constants of shadow training, each with its reason. The tuning split of `benchmarks/` set them."""

# How much is replayed
CLIENT_SIZE = 100
ROUNDS_BY_STEPS = ((40, 24), (150, 12), (500, 5))  # Up to so many steps, so many rounds a class for each of `batches`.
FEWEST_ROUNDS = 16  # For each class. With fewer, the folds say too little about the errors.
SETTLED = 0.04  # The error of the replays' own shares at which further rounds no longer change a verdict.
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
RIDGE = 0.5  # Of the features' squared length. Shadow rounds do as well with less, but real clients do not.
LEAST_DEVIATION = 0.1  # Of the median deviation. Entries that hardly vary are not trusted without limit.
LEAST_SIGNAL = 0.05  # Of what chance gives a layer. If none tells the classes apart, all then count alike.
LAYERS_BESIDE_COVARIANCES = 0.6  # Their weight. From 0.3 to 0.6 did best on GTSRB, and tiny models need the layers.
WHITENED_COVARIANCES = 0.7  # Their weight. They show unlisted layouts under a microscope that is not known.

# Calibration
INTERVAL = 0.90
LEAST_SHARE = 0.10  # `absent` means a share below this.
LEAST_PRESENT = 0.15  # Imaging that is fitted only roughly can move about 0.1 to a neighbour.
TWINS_BELOW = 0.15  # Of a whole share: what the regression shows of two classes' difference. Exact twins had 0.07.
MOST_ABSENT = 0.25  # Where a share of 0.10 would not show, `absent` states a larger one, up to this.
# The share of listed shadow clients that are less strange than the limit, by where their images come from. The unknown
# microscopes are harsher than real ones, and real images are their class's own, where a stranger shows plainly.
KEPT_LISTED = {"unknown": 0.83, "learnt": 0.91, "real": 0.995}
LEAST_SHOWN = 0.4  # Of a share. Where the regression shows less, as under a defence, noise is not blown up further.
NEIGHBOURS = 5  # The replays most like an update, by which its likeness is judged.
LEAST_AGREEMENT = 0.15  # An update's likeness to them over a replay's own. Noise has 0, and real clients 0.25 or more.
LEAST_CLASSIFIER_AGREEMENT = 0.05  # Its clients hold other labels than any replay, and may have as little as 0.09.
UPHILL = (0.25, 1.2)  # An update looks swapped if its negative agrees this well, and this many times better than it.
