"""What the back ends share. `csrc/host/lookup.cpp` repeats all but the coefficients."""

from typing import NamedTuple

NUM_SOURCES = 8  # places in the context that vote on the path
WINDOW = 16  # tokens compared before a source, and the longest run that counts
LOOKAHEAD = 3  # tokens after a source that are compared with the drafter's first choices
NUM_CANDIDATES = 8  # later ones count as probability 0, so that weights do not vary with k
FLOOR = 0.15  # added to the drafter's probability when it scales a token's votes
MIN_REACH = 0.002  # a path ends once it is less likely than this; no budget would take more
MAX_WEIGHT = 0.995


class Coefficients(NamedTuple):
    """A token's weight is the logistic function of these times its features."""

    bias: float
    votes_for: float  # log(1 + votes)
    votes_against: float  # log(1 + votes for other tokens)
    run: float  # log(1 + the longest run among its sources)
    agreeing: float  # log(1 + its sources that have a run)
    probability: float  # the drafter's for this token, q
    log_probability: float  # log(1 + 100 q)
    confidence: float  # the drafter's probability for its first choice
    shallowness: float  # 1 / depth
    temperature: float


# Fitted by benchmarks/calibrate.py.
COEFFICIENTS = Coefficients(-1.0, 0.3, -0.5, 0.9, 0.4, 2.0, 0.5, -2.3, -0.5, -0.5)
