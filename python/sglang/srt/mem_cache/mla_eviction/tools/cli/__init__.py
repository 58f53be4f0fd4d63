"""The subcommands, one module each, and the arguments that they share.

A subcommand's module docstring is its help text. The module defines
`add_arguments(add)` and `run(options, sglang_flags)`, which imports SGLang and returns
the exit status. Unknown flags are refused, unless the module's
`takes_sglang_flags(options)` returns True.
"""
