"""The offline tools, which a server never imports.

`cli` parses arguments, and `reports` formats the output. `replay.run` and
`simulate.run` run scenarios, for the command line and for the benchmarks. Both read
their requests with `traces` and size their pools with `sizing`.
"""
