"""Prefix cache eviction for MLA models, by learned reuse and recompute cost.

Nothing is imported here, so that each part loads with its own dependencies alone.
"""
