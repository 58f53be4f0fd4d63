"""Measures latent KV usage from the request-to-token table on the device.

The census never affects eviction. `kernel`, `twin` and `counter` need only torch and
Triton.
"""
