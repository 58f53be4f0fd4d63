"""Sizes the latent KV from the slot rows on the device. It never decides a victim.

`kernel`, `twin` and `counter` need only torch and Triton.
"""
