"""Replays traces through SGLang's real prefix cache, with no Scheduler or model.

`run.run` takes `scenario.ReplayScenario`s.
"""
