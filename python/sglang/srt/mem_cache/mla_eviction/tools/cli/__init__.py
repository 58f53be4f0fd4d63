"""The subcommands, a module each, and the arguments that they share.

A subcommand's docstring is its help. It has `add_arguments(add)` and
`run(options, sglang_flags)`, which imports SGLang and returns the exit status. Flags
that it does not know are refused, unless its `takes_sglang_flags(options)` is true.
"""
