"""The options and the output that the subcommands share."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Callable, Sequence

import msgspec

from ..traces.reading import MAX_REQUEST_TOKENS
from ..workloads.coding_agents import CONTEXT_TOKENS

# Like `add_argument`, but requires `help` and appends the default value to that text.
Add = Callable[..., None]

MODEL_HELP = "a folder with config.json or params.json, or a hub name"


def number(
    kind: type[float], low: float, high: float = math.inf
) -> Callable[[str], float]:
    """Returns an argparse type for numbers from `low` to below `high`."""

    def number(text: str) -> float:
        if not low <= (value := kind(text)) < high:
            limit = f" and below {high:,}" if high < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {low}{limit}")
        return value

    return number


def add_model(add: Add) -> None:
    """Adds --model-path, and --config for a file of SGLang's flags that may set it."""
    add("--model-path", help=f"{MODEL_HELP}; needed unless --config has it")
    add(
        "--config",
        action="append",
        metavar="FILE.yaml",
        help="SGLang's flags, as on the server; flags on the command line override "
        "the file",
    )


def require_model(model_path: str | None) -> str:
    if not model_path:
        raise ValueError("Pass --model-path, or a --config file that has `model-path`.")
    return model_path


def launch_words(options: argparse.Namespace, words: Sequence[str]) -> list[str]:
    """Returns the arguments for SGLang's parser, including any --config files."""
    files = [word for file in options.config or () for word in ("--config", file)]
    return [*(word for word in words if word != "--"), *files]


def add_host_ram(add: Add) -> None:
    add(
        "--host-ram-gb",
        type=number(float, 1, 1_000_000),
        metavar="GB",
        help="the RAM of one node; by default the usual RAM for its kind of GPU",
    )


def add_context_tokens(add: Add, meaning: str) -> None:
    add(
        "--context-tokens",
        type=number(int, 1, MAX_REQUEST_TOKENS),
        metavar="N",
        help=f"{meaning}; by default {CONTEXT_TOKENS:,}, which is typical of coding "
        "agents, or half of the context window if that is less",
    )


def add_kv_dtype(add: Add) -> None:
    add(
        "--kv-dtype",
        default="bf16",
        help="the pool's KV dtype: bf16, fp8, fp4, or a value of SGLang's "
        "--kv-cache-dtype",
    )


def add_server_url(add: Add) -> None:
    add(
        "--server-url",
        default="http://127.0.0.1:30000",
        help="the running server; $SGLANG_API_KEY is sent if set",
    )


def add_jobs(add: Add) -> None:
    add(
        "--jobs",
        type=number(int, 1),
        metavar="N",
        help="worker processes; by default one per core, as far as memory allows",
    )


def show(options: argparse.Namespace, data: object, text: str) -> None:
    print(json.dumps(msgspec.to_builtins(data), indent=2) if options.json else text)
