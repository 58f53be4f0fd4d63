"""Chooses the data-parallel rank of each request.

`placer.py` decides, from the prefixes sent to each rank and the ranks' load reports. It
imports neither SGLang nor torch.
"""
