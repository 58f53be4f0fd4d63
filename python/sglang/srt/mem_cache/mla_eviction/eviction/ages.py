"""Log-spaced bins for idle time (age), which is measured in admitted requests."""

import bisect
import math

import numpy as np

# Two bins per doubling up to 2^19, with the first few merged. Finer bins would get too
# little data.
EDGE_LIST = [0, *(math.isqrt(2**power) for power in range(4, 39))]
EDGES = np.array(EDGE_LIST)
WIDTHS = np.diff(EDGES)
BINS = len(WIDTHS)
MAX_AGE = EDGE_LIST[-1] - 1
BIN_OF_AGE = np.repeat(np.arange(BINS, dtype=np.int8), WIDTHS)


def bin_of(age: float) -> int:
    return bisect.bisect(EDGE_LIST, age, 0, BINS) - 1
