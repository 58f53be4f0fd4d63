"""Chooses the data-parallel rank of each request.

`placer` decides from a `prefix_table`, the `rank_loads` and the `returns` seen, and
imports neither SGLang nor torch. `arrivals` dates the ranks' reports. `dispatcher` runs
it all in the data-parallel controller.
"""
