"""Chooses the data-parallel rank of each request.

`placer` decides from a `prefix_table`, the `rank_loads` and the `returns` seen, and
imports neither SGLang nor torch. `dispatcher` runs it in the data-parallel controller.
"""
