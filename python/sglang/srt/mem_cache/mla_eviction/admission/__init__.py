"""Decides when a new context may enter a full cache.

`gate` decides, with `line`, `room`, `returns` and `meter`. Those import neither SGLang
nor torch. `adapter` alone knows the scheduler's planner.
"""
