"""What the commands that start their own servers and write a report have in common."""

import argparse
import importlib.metadata
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from sglang_mla_eviction.config import CONFIG_FLAG, FLAG
from sglang_mla_eviction.tools.reports.tables import as_cell

_PACKAGES = "sglang-mla-eviction", "sglang", "torch"
_OWN_FLAGS = "--max-total-tokens", "--log-level", "--api-key", "--admin-api-key"


def parse_with_server_flags(
    parser: argparse.ArgumentParser, *own_flags: str
) -> tuple[argparse.Namespace, list[str]]:
    """Unknown flags are SGLang's, except for those that the command sets itself."""
    options, flags = parser.parse_known_args()
    for name in (FLAG, CONFIG_FLAG, *_OWN_FLAGS, *own_flags):
        if any(flag.startswith(name) for flag in flags):
            parser.error(f"it starts its own servers, so leave out {name}")
    return options, flags


def claim(output: Path) -> None:
    """Fails now if it cannot be written, and no old report passes for this run's."""
    output.write_text("The run has not finished.\n")


def facts(model: str, on_cpu: bool, flags, more: dict[str, str]) -> str:
    hardware = f"{os.cpu_count()} CPU cores and no GPU"
    if not on_cpu:
        hardware = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    versions = (f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
    setup = {
        "Model": model,
        "Machine": hardware,
        "Versions": ", ".join(versions),
        "Flags": shlex.join(flags),
        **more,
    }
    return "\n".join(f"    {name}: {as_cell(text)}" for name, text in setup.items())


def run(main: Callable[[], object]) -> None:
    try:
        sys.exit(main())
    except (ValueError, OSError, RuntimeError) as error:
        sys.exit(str(error))
