"""The bins in which idle time is counted. Its unit is one admitted request."""

import bisect
import math

import numpy as np

# Half-octaves up to 2^19, the first few merged: finer bins would stay empty of data.
EDGE_LIST = [0, *(math.isqrt(2**power) for power in range(4, 39))]
EDGES = np.array(EDGE_LIST)
WIDTHS = np.diff(EDGES)
BINS = len(WIDTHS)
MAX_AGE = EDGE_LIST[-1] - 1
BIN_OF_AGE = np.repeat(np.arange(BINS, dtype=np.int8), WIDTHS)


def bin_of(age: float) -> int:
    return bisect.bisect(EDGE_LIST, age, 0, BINS) - 1
