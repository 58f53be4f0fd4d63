"""Reads a launch line, and the YAML file that it names, with SGLang's own parser."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import yaml

from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

_REQUIRED = "--model-path", ""
_FLAG = re.compile(r"--[\w-]+(=|$)")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


class Parsed(NamedTuple):
    # Without the flags that SGLang refuses.
    given: argparse.Namespace
    # The values that are not the defaults.
    changed: dict[str, object]
    # SGLang's message for each flag that it refuses.
    errors: list[str]


def parse(words: Sequence[str]) -> Parsed:
    """Parses each flag that it can. Raises ValueError if `--config` is unreadable."""
    load_plugins()
    parser = _Parser(add_help=False)
    ServerArgs.add_cli_args(parser)
    # So that an `auto` that is given can be told from none.
    parser.set_defaults(kv_cache_dtype=None)
    usual = parser.parse_args(_REQUIRED)
    accepted, errors = [], []
    # One at a time, since argparse stops at its first error.
    for flag in _by_flag(_with_config(parser, list(words))):
        try:
            parser.parse_args([*_REQUIRED, *flag])
            accepted += flag
        except ValueError as error:
            errors.append(
                str(error) if flag[0] in str(error) else f"{flag[0]}: {error}"
            )
    given = parser.parse_args([*_REQUIRED, *accepted])
    changed = {k: v for k, v in vars(given).items() if v != getattr(usual, k, None)}
    return Parsed(given, changed, errors)


def _with_config(parser: argparse.ArgumentParser, words: list[str]) -> list[str]:
    """Puts the config file's flags first, so that the others win."""
    try:
        return ConfigArgumentMerger(parser).merge_config_with_args(words)
    except AttributeError:
        reason = "each of its keys must be the name of a flag"
    except (ValueError, TypeError, OSError, RecursionError, yaml.YAMLError) as error:
        reason = str(error)
    named = " ".join(words[words.index("--config") :][:2])
    raise ValueError(f"Cannot read {named}: {reason}")


def _by_flag(words: Sequence[str]) -> list[list[str]]:
    """Groups each flag with its values."""
    flags: list[list[str]] = []
    for word in words:
        if not flags or _FLAG.match(word):
            flags.append([])
        flags[-1].append(word)
    return flags
