"""The `sglang-mla-eviction` command. Each subcommand imports SGLang when it runs."""

from __future__ import annotations

import argparse
import atexit
import functools
import gc
import importlib
import importlib.metadata
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ... import tools

# Each has a module NAME_command.
COMMANDS = ("validate", "plan", "replay", "simulate", "calibrate")
_PROGRAM = "sglang-mla-eviction"
# Not the plugin's constant: importing that already needs SGLang's dependencies.
_SGLANG = "sglang==1.0.1"
_OBJECTS_PER_COLLECTION = 200_000


def _add(parser: argparse.ArgumentParser, *names: str, help: str, **more: Any) -> None:
    shown = " (default: %(default)s)" if "default" in more else ""
    parser.add_argument(*names, help=help + shown, **more)


def _parser() -> argparse.ArgumentParser:
    from ...config import FLAG

    parser = argparse.ArgumentParser(
        prog=_PROGRAM,
        description=f"Tools for SGLang's {FLAG}.",
        epilog="Exit status: 0 for success, 1 for a failed validation, 2 for an error.",
    )
    version = importlib.metadata.version(parser.prog)
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    commands = parser.add_subparsers(required=True, dest="command")
    for name in COMMANDS:
        module = importlib.import_module(f".{name}_command", __package__)
        text = module.__doc__
        usage = getattr(module, "USAGE", None)
        sub = commands.add_parser(
            name, help=text, description=text, usage=usage, allow_abbrev=False
        )
        sub.set_defaults(module=module)
        sub.add_argument("--json", action="store_true", help="print JSON, for scripts")
        module.add_arguments(functools.partial(_add, sub))
    return parser


def console_script() -> int:
    """Runs `main`, and skips the seconds that Python would take to unload SGLang."""
    status = None

    # Exit handlers run in reverse order, so this one runs after SGLang's and torch's.
    @atexit.register
    def exit_without_unloading() -> None:
        if status is not None:
            sys.stdout.flush()
            os._exit(status)

    status = main()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(argv)
    except ModuleNotFoundError as error:
        cause = f"{error}. Install SGLang with its dependencies: pip install {_SGLANG}"
    except (ValueError, OSError) as error:
        cause = str(error)
    print(f"{_PROGRAM}: {cause}", file=sys.stderr)
    return 2


def _run(argv: Sequence[str] | None) -> int:
    parser = _parser()
    options, others = parser.parse_known_args(argv)
    takes_others = getattr(options.module, "takes_sglang_flags", lambda _: False)
    if others and not takes_others(options):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    # Importing SGLang makes millions of objects that never die. By default, collecting
    # them again and again takes a quarter of `plan`'s time.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    # Loading a model's config raises the root logger's level, which would hide ours.
    logging.getLogger(tools.__name__).setLevel(logging.WARNING)
    if options.command != "validate":
        # SGLang remarks on the missing GPU, which these commands do not need.
        warnings.filterwarnings("ignore", module="sglang[.]")
        logging.getLogger("sglang").setLevel(logging.ERROR)
    return options.module.run(options, others)
