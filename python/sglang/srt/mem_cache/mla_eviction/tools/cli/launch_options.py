"""What `simulate` takes from SGLang's flags. It imports SGLang."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Sequence

from ...config import CONFIG_FLAG, parse_config
from ...observe.recording import RecordedServer
from ..simulate.flags import LaunchLine, launch_line
from ..sizing.sizes import SIZING_FLAGS
from ..traces.reading import MAX_REQUEST_TOKENS
from .inputs import MAX_POOL_TOKENS

logger = logging.getLogger(__name__)

# The command's options that SGLang has too, each with its name there.
_SHARED_OPTIONS = {
    "model_path": "model_path",
    "tokenizer_path": "tokenizer_path",
    "kv_dtype": "kv_cache_dtype",
    "page_size": "page_size",
    "mla_eviction_config": "mla_eviction_config",
}


def read_launch_line(options: argparse.Namespace, words: Sequence[str]) -> LaunchLine:
    """Also sets each of the `options` that only the line or its file gives."""
    files = [word for file in options.config or () for word in ("--config", file)]
    line = launch_line(
        [*(word for word in words if word != "--"), *files], SIZING_FLAGS
    )
    _fill_in(options, line.given)
    if not options.model_path:
        raise ValueError("Pass --model-path, or a --config file that has `model-path`.")
    if parse_config(options.mla_eviction_config).record_dir is not None:
        raise ValueError(
            f"Drop record_dir from {CONFIG_FLAG}: simulated requests would be mistaken "
            "for real ones."
        )
    if line.ignored:
        logger.warning(
            "Ignored, since both sides run with the given pool and pass times: %s.",
            ", ".join(line.ignored),
        )
    if line.given.tp_size not in (1, 8) and not options.hardware:
        logger.warning("--node stands for eight GPUs a replica. Pass --hardware.")
    if line.given.speculative_algorithm and not line.given.max_running_requests:
        logger.warning(
            "Under speculation a server lowers its default --max-running-requests, to "
            "48 for most models, and a simulation does not. Pass the server's value."
        )
    return line


def _fill_in(options: argparse.Namespace, given: argparse.Namespace) -> None:
    for name, theirs in _SHARED_OPTIONS.items():
        if getattr(options, name) is None:
            setattr(options, name, getattr(given, theirs))
    if (options.page_size or 0) >= MAX_REQUEST_TOKENS:
        raise ValueError(f"--page-size must be below {MAX_REQUEST_TOKENS:,}.")
    if (tokens := given.max_total_tokens) and not options.pool_tokens:
        if tokens >= MAX_POOL_TOKENS:
            raise ValueError(f"--max-total-tokens must be below {MAX_POOL_TOKENS:,}.")
        options.pool_tokens = [tokens]


def host_flags(
    given: argparse.Namespace, server: RecordedServer | None, pool_tokens: int
) -> list[str]:
    """As in `replay`, a size turns the host tier on, and a ratio of 0 turns it off."""
    flags = ["--enable-hierarchical-cache"]
    if given.hicache_ratio == 0 and not given.hicache_size:
        return []
    if server is None or server.host_tokens is None:
        return flags if given.hicache_ratio or given.hicache_size else []
    # SGLang rounds down to a page and adds one, as it did on that server.
    ratio = max(server.host_tokens - server.page_size / 2, 1) / pool_tokens
    flags.append(f"--hicache-ratio={ratio}")
    if server.write_policy is not None:
        flags.append(f"--hicache-write-policy={server.write_policy}")
    return flags
