"""Reads a launch line, and the YAML file that it names, with SGLang's own parser."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence, Set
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


class _Merger(ConfigArgumentMerger):
    """Continues past a key that SGLang refuses, and adds the message to `errors`."""

    def __init__(self, parser: argparse.ArgumentParser, errors: list[str]):
        super().__init__(parser)
        self._errors = errors

    def _convert_config_to_args(self, config: dict[str, object]) -> list[str]:
        words = []
        for key, value in config.items():
            try:
                words += super()._convert_config_to_args({key: value})
            except ValueError as error:
                self._errors.append(_naming(f"--{key}", error))
        return words


def _naming(flag: str, error: ValueError) -> str:
    return str(error) if flag in str(error) else f"{flag}: {error}"


class Flag(NamedTuple):
    # As typed, with its values.
    words: list[str]
    # The fields of ServerArgs that the flag sets, even if to their defaults.
    names: set[str]


class Parsed(NamedTuple):
    # The parsed values, without the flags that SGLang refuses.
    given: argparse.Namespace
    # The values that are not the defaults.
    changed: dict[str, object]
    # SGLang's message for each flag that it refuses.
    errors: list[str]
    # The accepted flags, starting with the config file's.
    flags: list[Flag]

    @property
    def named(self) -> set[str]:
        """The fields that the line sets, even if to their defaults."""
        return {name for flag in self.flags for name in flag.names}

    def words_without(self, names: Set[str]) -> list[str]:
        kept = (flag for flag in self.flags if flag.names.isdisjoint(names))
        return [word for flag in kept for word in flag.words]


def parse(words: Sequence[str]) -> Parsed:
    """Parses every valid flag. Raises ValueError if `--config` is unreadable."""
    load_plugins()
    parser = _Parser(add_help=False)
    ServerArgs.add_cli_args(parser)
    # Distinguishes an explicit `auto` from no flag.
    parser.set_defaults(kv_cache_dtype=None)
    usual = parser.parse_args(_REQUIRED)
    flags: list[Flag] = []
    errors: list[str] = []
    # One at a time, since argparse stops at its first error.
    for flag in _by_flag(_with_config(_Merger(parser, errors), list(words))):
        try:
            unset = argparse.Namespace(**dict.fromkeys(vars(usual)))
            found = vars(parser.parse_args([*_REQUIRED, *flag], unset))
            names = {name for name, value in found.items() if value not in (None, "")}
            flags.append(Flag(flag, names))
        except ValueError as error:
            errors.append(_naming(flag[0], error))
    given = parser.parse_args([*_REQUIRED, *(word for f in flags for word in f.words)])
    changed = {k: v for k, v in vars(given).items() if v != getattr(usual, k, None)}
    return Parsed(given, changed, errors, flags)


def _with_config(merger: _Merger, words: list[str]) -> list[str]:
    """Puts the config file's flags first, so that the command line overrides them."""
    try:
        return merger.merge_config_with_args(words)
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
