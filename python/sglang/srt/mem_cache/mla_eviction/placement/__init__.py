"""Chooses the data-parallel rank of each request.

`placer.py` makes the choice, from the prefixes sent to each rank and the ranks' load
reports. That module imports neither SGLang nor torch.
"""
