"""Decides when an uncached context may enter a full cache.

A waiting request is either *ready* (the scheduler may admit it as usual) or *held*.
`controller` makes the decisions, and neither it nor the modules that it uses import
SGLang or torch. `adapter` and `queue_tracker` connect the controller to the scheduler.
"""
