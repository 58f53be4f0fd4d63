"""The offline tools, which a server never imports.

`cli` parses arguments, and `reports` prints. `replay.run` and `simulate.run` take
scenarios, and also serve the benchmarks. Both read `traces` and size pools by `sizing`.
"""
