"""The tuned constants of unmixing, each with its reason."""

# What is simulated
BATCH = 10  # Images that go through the model together, about as many as in a client's batch.
CLIENT_BATCHES = (2, 5)  # A simulated client holds 20 to 50 images.
FOLDS = 4  # Calibration simulates clients from one fold, and unmixes them by a regression on the others.
LEAST_PRIORS = 2 * FOLDS
ENTRIES = 2**14  # Weights that the regression reads. Three times as many gave the same shares.
WIDE_ENTRIES = 2**17  # Weights to choose those from, against a defence or for single cells.

# The regression
RIDGE = 0.03  # Of one row's squared length. It keeps the sampled covariance from being trusted too far.
LEAST_DEVIATION = 0.1  # Of the median deviation. Entries that hardly vary are not trusted without limit.
SUM_WEIGHT = 30  # Of the column that makes amounts add up to 1, where a row's other columns have a length of about 1.
ADAM_SLOPE = 0.4  # Of log change against log gradient, which is about 1 under SGD and about 0 under Adam.
ADAM_LEAD = 1.5  # Deviations by which the gradients' signs must fit better than they do, as noise favours either.

# The search for the imaging. Each is a ratio of the parts of the update that are left unexplained.
WORTH_A_STEP = 0.99  # Smaller gains are chance.
WORTH_LEAVING = 0.95  # The paper's imaging is kept unless another does this well, as its simulations can be reused.
GOOD_FIT = 0.9  # Of noise, over 0.99 is left.

# Calibration
SIMULATED_CLIENTS = 400
WORST_RATIO = 5.0  # Of an update's residual to a simulated one's. Real rounds stay below it, and noise lies far above.
LEAST_SIGNAL = 3.0  # Deviations by which a defended update must stand out from its noise to have shares at all.
ADAM_MARGIN = 0.2  # Adam moves the weights far enough to change the gradients, which are simulated at the start.
ADAM_KEPT = 0.6  # It also evens the shares out, so that a class may show only this part of its own.
TILE_MARGIN = 0.12  # A class at the wrong scale resembles its neighbour, and the scale is only fitted.
TWIN_MARGIN = 0.15  # Where only some classes have real images, a real client lends part of its share to those.
FOUND_MARGIN = 0.04  # In a real round, one class's steps change the gradients of the next.

# Whether the closest class is the client's. Set on clients whose library was left out of the priors.
RATIO_WEIGHT = 0.3  # Of the residual's ratio above 1, beside the shares that go astray.
MOST_ASTRAY = 0.42  # Beyond what simulated clients show. Listed libraries mostly stay 0.2 below it.
ADAM_ASTRAY, TILE_ASTRAY = 0.55, 0.35  # More under Adam, which scatters shares, and where the scale is only fitted.

# Single cells
PILOT_CELLS, PILOT_RENDERS = 100, 4  # Enough to see in which entries cells differ.
CELL_RENDERS, CELL_IMAGES = (8, 20), 3000  # Of each cell, for each round: as many as keep to that number in all.
OTHER_IMAGES = 2 * BATCH  # Of each other class, which the client may hold too.
SHRINKAGE = 2  # Of the median precision. It draws cells that are hard to tell apart towards their common mean.
