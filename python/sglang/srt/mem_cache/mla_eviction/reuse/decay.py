"""Exponential decay for the running sums behind recent averages."""


def kept_share(amount: float, horizon: float) -> float:
    """Returns the share of a sum that is left after `amount` more time or traffic.

    This approximates exp(-amount / horizon). `exp` itself may round differently on each
    rank.
    """
    return 1 / (1 + amount / horizon)
