"""Makes a script's command line from the signatures of its functions.

A positional parameter is an argument, and a keyword-only one is an option."""

import argparse
import inspect
import sys
from pathlib import Path

from sglang_mla_eviction.tools.cli.options import number

_COUNT, _SEED = {"type": number(int, 1)}, {"type": number(int, 0)}
_MANY = {"nargs": "+"}
# What a parameter means, in every script that has it.
_PARAMETERS = {
    "trace": {"type": Path},
    "traces": {"type": Path, **_MANY},
    "folder": {"type": Path},
    "first_seed": _SEED,
    "seeds": _SEED | _MANY,
    "rate": {"type": float},
    **dict.fromkeys(("requests", "pool_tokens", "mixes", "turns", "contexts"), _COUNT),
    **dict.fromkeys(("agents", "clients", "caps"), _COUNT | _MANY),
    "jobs": _COUNT | {"help": "worker processes; by default one a core"},
}


def main(*commands, **parameters) -> None:
    """Runs the one command, or the subcommand that the user names. `parameters` has
    the keywords of `add_argument` for those that only this script has."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    subparsers = parser.add_subparsers(required=True) if commands[1:] else None
    for command in commands:
        own, name, text = parser, command.__name__.replace("_", "-"), command.__doc__
        if subparsers:
            own = subparsers.add_parser(name, help=text, description=text)
        own.set_defaults(command=command)
        for parameter in inspect.signature(command).parameters.values():
            _add(own, parameter, (_PARAMETERS | parameters).get(parameter.name, {}))
    options = vars(parser.parse_args())
    try:
        options.pop("command")(**options)
    except ValueError as error:
        sys.exit(str(error))


def _add(parser, parameter, keywords) -> None:
    name, default = parameter.name, parameter.default
    if parameter.kind is parameter.KEYWORD_ONLY:
        name, keywords = f"--{name.replace('_', '-')}", keywords | {"default": default}
        if default is False:
            keywords["action"] = "store_true"
        elif default is not None:
            keywords.setdefault("help", "default: %(default)s")
    parser.add_argument(name, **keywords)
