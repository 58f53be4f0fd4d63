"""Decides when an uncached context may enter a full cache.

A waiting request is either *ready*, and the scheduler may admit it as usual, or *held*.
`controller` decides, with `held_queue`, `working_set`, `reuse_intervals` and
`prefill_time`, none of which imports SGLang or torch. `adapter` and `queue_tracker`
connect it to the scheduler.
"""
