"""SGLang's real Scheduler, with no weights and in simulated time.

`run.run` takes `scenario.Scenario`s, and builds a `server.SimulatedServer` for each. A
server patches SGLang's globals and the `time` module, so each needs its own process.
"""
