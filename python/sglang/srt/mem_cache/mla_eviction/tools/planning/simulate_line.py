"""The `simulate` command that `plan` prints for a layout."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence, Set

from ...config import CONFIG_FLAG
from ..simulate.flag_parsing import Parsed
from ..simulate.flags import bad_ranks, is_refused
from ..simulate.speculation import assumed_acceptance_length
from ..sizing.launch_plan import LaunchPlan, Machine
from ..traces.reading import MAX_POOL_TOKENS
from ..workloads.coding_agents import (
    FIRST_TOKEN_TARGET_S,
    MIN_CONTEXT_TOKENS,
    longest_context_tokens,
)


def simulate_line(
    model_path: str,
    line: Parsed,
    left_out: Set[str],
    added: Sequence[str],
    sizes: LaunchPlan,
    machine: Machine,
    context_tokens: int,
    agents: int | None,
) -> tuple[str | None, list[str]]:
    """Returns the command, and notes on where the command differs from the plan.

    The command is None if `simulate` would refuse it. Its SGLang flags are those of
    `line`, minus `left_out`, plus `added`. It runs `agents` clients if they are given,
    and otherwise searches for the server's capacity.
    """
    given, notes = line.given, []
    longest = longest_context_tokens(sizes.window_tokens)
    problems = list(bad_ranks(given, given.tp_size))
    if longest < MIN_CONTEXT_TOKENS:
        problems.append(f"No generated agent fits {sizes.window_tokens:,} tokens.")
    if sizes.pool_tokens >= MAX_POOL_TOKENS:
        problems.append(f"Its pool must be under {MAX_POOL_TOKENS:,} tokens.")
    try:
        acceptance_length = assumed_acceptance_length(given, model_path)
    except ValueError as error:
        problems.append(str(error))
    if problems:
        return None, [f"`simulate` cannot run this. {' '.join(problems)}"]

    mean_tokens = max(min(context_tokens, longest), MIN_CONTEXT_TOKENS)
    if mean_tokens != context_tokens:
        notes.append(
            f"`simulate` gets --context-tokens {mean_tokens}, not {context_tokens}, "
            "since the generated agents' mean prompt must be from "
            f"{MIN_CONTEXT_TOKENS:,} to {longest:,} here."
        )
    if acceptance_length:
        notes.append(
            f"--acceptance-length {acceptance_length:g} is an assumption. Replace it "
            "with the `accept len` that your server logs."
        )
    options: dict[str, object] = {
        "--model-path": model_path,
        "--node": machine.node,
        "--context-tokens": mean_tokens,
        "--clients": agents,
        "--first-token-target": None if agents else FIRST_TOKEN_TARGET_S,
        # The plan's counts assume that sessions are spread evenly over the ranks.
        "--router": "fewest-sessions" if sizes.ranks > 1 else None,
        "--acceptance-length": acceptance_length,
        "--storage-gb": sizes.storage_tokens and f"{machine.storage_gb:g}",
    }
    if "tp_size" not in line.named:
        options["--tp-size"] = 1
    # Pass the planned pool. Otherwise `simulate` would estimate a different size, or
    # use --max-total-tokens even if that many do not fit.
    if machine.kv_gib is not None or given.max_total_tokens:
        options |= {"--pool-tokens": sizes.pool_tokens, "--kv-dtype": sizes.kv_dtype}
    elif machine.host_ram_gb:
        options["--host-ram-gb"] = f"{machine.host_ram_gb:g}"
    if given.mla_eviction_config is not None:
        config = json.loads(given.mla_eviction_config)
        # Simulated requests must not get into a server's recordings.
        config.pop("record_dir", None)
        options[CONFIG_FLAG] = json.dumps(config)
    own = [str(word) for pair in options.items() if pair[1] for word in pair]
    flags = line.words_without({*left_out, *filter(is_refused, line.changed)})
    return shlex.join(["sglang-mla-eviction", "simulate", *own, *flags, *added]), notes
