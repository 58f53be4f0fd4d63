"""The decay of the running sums from which recent averages are taken."""


def kept_share(amount: float, horizon: float) -> float:
    """Returns the share of a sum that is left after `amount` more time or traffic.

    It approximates exp(-amount / horizon), which may round differently on each rank.
    """
    return 1 / (1 + amount / horizon)
