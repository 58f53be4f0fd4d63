"""Decides when an uncached context may enter a full cache.

A waiting request is either *ready*, and the scheduler may admit it as usual, or *held*.
`controller` decides, with modules that import neither SGLang nor torch. `adapter` and
`queue_tracker` connect it to the scheduler.
"""
