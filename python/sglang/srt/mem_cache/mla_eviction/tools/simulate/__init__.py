"""SGLang's real Scheduler, with no weights and in simulated time.

`server.SimulatedServer` puts the parts together. It changes SGLang's globals and the
`time` module for good, so each one needs a process of its own.
"""
