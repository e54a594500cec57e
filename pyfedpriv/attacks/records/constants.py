"""The tuned constants of membership inference, each with its reason. They were set on the lab's `tune` split."""

# The gradients
PASSES = 8  # Passes over the candidates. Each uses other weights, and other batches for BatchNorm.
BATCH, BATCH_PIXELS = 10, 2**18  # Images that go through the model together, as a client's do. Fewer if they are large.
CHANNELS, MOST_ENTRIES = (64, 32, 16, 8), 2**17  # The most channels of each layer that keep a gradient this small.
FEATURES = 4  # A linear layer has no kernel, so it gives this many times as many rows and columns.
MOST_DEVIATIONS = 1600  # Single passes' gradients that are kept. The regression's time grows with their square.
SIDE_WEIGHTS = 0.0, 1.2  # The range of a side head's loss beside the main one's. Usual recipes take 0.1 to 1.

# The replays that find the weights for those passes
GUESSES = {"sgd": (1, 0.01), "adam": (2, 1e-3)}  # Without the recipe: the epochs, and the rate that is tried first.
RATE_TRIALS = 2  # Each scales the rate by how far its round fell short of the update.
MOST_REPLAYED_STEPS = 150  # Each pass gets a round of its own if they are short. Long ones serve several passes.
PILOT = 4 * BATCH  # Candidates whose first gradients tell Adam from SGD.

# The views
RENDERS = 16  # Of a mask that has no image. The noise of the client's own is unknown, and is averaged out.
VIEWS = 8  # Of each image under augmentation: enough for all flips and quarter turns.
VIEW_STEPS = 16  # Of a replay, in which about seven of those eight turn up.
SAME_VIEW = 0.995  # The correlation above which two views differ only in brightness and contrast.

# The regression. The ridges are parts of a whitened deviation's squared length.
RIDGE = 0.05  # On the amounts. It shares an amount among candidates that are near copies.
DEVIATION_RIDGE = 0.3  # On how a candidate's gradient varies between passes. A tenth of it did about as well.
DAMPING = 0.003  # Of the whitening. What sets an image apart lies in directions in which gradients are small.
ADAM_DAMPING, ADAM_RIDGE = 0.2, 1.0  # In place of those two. Adam's own division leaves noise in all directions.
WHITENING_ROWS = 400  # Deviations from which the whitening is learnt.
LEAST_SIZE = 0.001  # Of a layer's mean. Adam's divisor is kept above it, so that idle weights do not dominate.
LEAST_SIGNAL = 0.05  # Of a defence's noise. An update that seems to hold less is taken to hold this much.
SCATTER = 0.15  # Of a member's amount. Members differ this much even without noise, as some come early in the round.
