"""The arguments that say how `simulate`'s clients behave, and what they ask of it."""

from __future__ import annotations

import argparse
import math

from ..simulate.clients import Load
from ..simulate.target import Target
from ..workloads import coding_agents
from .options import Add, add_context_tokens, number

# A week.
_MAX_SECONDS = 604_800


def add_load_arguments(add: Add) -> None:
    def seconds(name: str, least: float, text: str) -> None:
        add(name, type=number(float, least, _MAX_SECONDS), metavar="SECONDS", help=text)

    add(
        "--rate",
        type=number(float, 0.0001, 1_000_000),
        nargs="+",
        default=[1.0],
        metavar="X",
        help="send requests this many times as fast as their timestamps say",
    )
    add(
        "--clients",
        type=number(int, 1),
        nargs="+",
        metavar="N",
        help="a closed loop: each client works through one session after another",
    )
    add_context_tokens(add, "the mean prompt of the generated agents")
    seconds(
        "--pause",
        0,
        "the median between a generated agent's turns; by default "
        f"{coding_agents.PAUSE_S:g}",
    )
    seconds(
        "--duration", 0.001, "to measure; clients play the sessions again if need be"
    )
    seconds("--warm-up", 0, "before that, which count in no figure")
    seconds("--longest-pause", 0, "between a session's turns")
    seconds(
        "--client-timeout", 0.001, "for a first token, after which a try is given up"
    )
    seconds(
        "--idle-timeout",
        0.001,
        "as --client-timeout, but of silence, which the flag's keep-alives break",
    )
    add(
        "--tries",
        type=number(int, 1, 20),
        help="of each turn, after which its session fails; by default it goes on",
    )
    add(
        "--seed",
        type=int,
        default=0,
        help="for the generated agents, the sessions' order and random ranks",
    )


def add_target_arguments(add: Add) -> None:
    add(
        "--first-token-target",
        type=number(float, 0),
        metavar="SECONDS",
        help="find the most clients, or else the highest rate, at which each side "
        "holds this",
    )
    add(
        "--inter-token-target",
        type=number(float, 0),
        metavar="MS",
        help="as --first-token-target, and may be given with it",
    )
    add(
        "--percentile",
        type=number(float, 1),
        default=90.0,
        help="of requests, and of clients, which must meet that target",
    )
    add(
        "--agents",
        type=number(int, 1, 10**9),
        metavar="N",
        help="find how many nodes each side needs for this many clients; the target is "
        f"by default a first token within {coding_agents.FIRST_TOKEN_TARGET_S} s",
    )


def check_load_options(options: argparse.Namespace) -> None:
    if options.traces and (options.context_tokens, options.pause) != (None, None):
        raise ValueError(
            "--context-tokens and --pause shape the generated agents. Drop them, or "
            "the traces."
        )
    if options.traces and options.warm_up and options.duration is None:
        raise ValueError("--warm-up needs --duration.")
    if options.percentile > 100:
        raise ValueError("--percentile must be at most 100.")
    several = len(options.rate) > 1 or len(options.clients or ()) > 1
    if several and target_of(options):
        raise ValueError(
            "A target is searched for from one load. Give --rate and --clients "
            "one value each, at most."
        )


def target_of(options: argparse.Namespace) -> Target | None:
    first_token_s, inter_token_ms = (
        options.first_token_target,
        options.inter_token_target,
    )
    if (first_token_s, inter_token_ms) == (None, None):
        if not options.agents and (options.traces or options.clients):
            return None
        first_token_s = coding_agents.FIRST_TOKEN_TARGET_S
    return Target(first_token_s, options.percentile, inter_token_ms)


def loads_of(options: argparse.Namespace) -> list[Load]:
    """What the options leave out is as in the load that generated agents usually get,
    or with traces has no limit."""
    usual = Load() if options.traces else coding_agents.LOAD
    warm_up_s, pause_s = options.warm_up, options.longest_pause
    return [
        Load(
            rate=rate,
            clients=clients,
            warm_up_s=usual.warm_up_s if warm_up_s is None else warm_up_s,
            warms_up_after_ramp=usual.warms_up_after_ramp and warm_up_s is None,
            joins_by_length=usual.joins_by_length,
            duration_s=options.duration or usual.duration_s,
            longest_pause_s=usual.longest_pause_s if pause_s is None else pause_s,
            timeout_s=options.client_timeout or math.inf,
            idle_timeout_s=options.idle_timeout or math.inf,
            tries=options.tries,
            seed=options.seed,
        )
        for clients in dict.fromkeys(options.clients or [None])
        for rate in dict.fromkeys(options.rate)
    ]
