"""The figures about prompts that `replay` and `simulate` both report."""

import numpy as np

from ..model.cost import PrefillCost
from ..observe.lengths import LENGTH_CLASSES, length_class


def prefill_flops(cost: PrefillCost, tokens: np.ndarray) -> np.ndarray:
    """Returns the FLOPs to prefill a prefix of each length."""
    return np.array([float(cost.of_prefix(length)) for length in tokens.tolist()])


def by_prompt_length(tokens: np.ndarray) -> dict[str, np.ndarray]:
    """Returns a mask over the prompts for each non-empty length class."""
    classes = np.array([length_class(length) for length in tokens.tolist()])
    return {name: classes == name for name in LENGTH_CLASSES if name in classes}
