"""What the back ends share. `csrc/host/lookup.cpp` repeats all but the coefficients."""

from typing import NamedTuple

NUM_SOURCES = 8  # places in the context that vote on the path
WINDOW = 16  # tokens compared before a source, and the longest run that counts
LOOKAHEAD = 3  # tokens after a source that are compared with the drafter's first choices
NUM_CANDIDATES = 8  # later ones count as probability 0, so that weights do not vary with k
# The token with the largest (votes + FREE_VOTES) * (drafter's probability + FLOOR) wins.
FREE_VOTES = 16
FLOOR = 0.05
MIN_REACH = 0.002  # a path ends once it is less likely than this; no budget would take more
MAX_WEIGHT = 0.995


class Coefficients(NamedTuple):
    """A token's weight is the logistic function of these times its features."""

    bias: float
    votes_for: float  # log(1 + votes)
    votes_against: float  # log(1 + votes for other tokens)
    run: float  # log(1 + the longest run among its sources)
    full_run: float  # 1 if that run fills the window
    agreeing: float  # log(1 + its sources that have a run)
    probability: float  # the drafter's for this token, q
    log_probability: float  # log(1 + 100 q)
    confidence: float  # the drafter's probability for its first choice
    shallowness: float  # 1 / depth
    temperature: float


# Fitted by benchmarks/calibrate.py.
COEFFICIENTS = Coefficients(-1.64, 0.10, -0.38, 1.11, 0.45, 0.60, 0.77, 0.56, -2.22, -0.62, -0.40)
