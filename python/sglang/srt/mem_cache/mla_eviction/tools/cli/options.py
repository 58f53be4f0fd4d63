"""Small pieces of every subcommand."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Callable
from typing import Any

import msgspec

# As `add_argument`, but it needs `help`, to which it adds the default.
Add = Callable[..., None]

MODEL_HELP = "a folder with config.json or params.json, or a hub name"


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not low <= (value := kind(text)) < high:
            limit = f" and below {high:,}" if high < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {low}{limit}")
        return value

    return number


def add_kv_dtype(add: Add) -> None:
    add(
        "--kv-dtype",
        default="bf16",
        help="of the pool: bf16, fp8, fp4, or a value of SGLang's --kv-cache-dtype",
    )


def add_jobs(add: Add) -> None:
    add(
        "--jobs",
        type=number(int, 1),
        metavar="N",
        help="worker processes; by default one a core, as far as memory allows",
    )


def show(options: argparse.Namespace, data: Any, text: str) -> None:
    print(json.dumps(msgspec.to_builtins(data), indent=2) if options.json else text)
