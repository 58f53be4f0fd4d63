"""Chooses the data-parallel rank of each request.

`placer` decides, and imports neither SGLang nor torch. `dispatcher` runs it in SGLang's
data-parallel controller.
"""
