"""One copy of the latents in RAM for several tensor-parallel ranks.

`planning.py` decides at start-up whether the ranks share, and how much larger the tier
gets. `tier.py` builds it, and `ordering.py` orders the ranks' copies to and from it.
"""
