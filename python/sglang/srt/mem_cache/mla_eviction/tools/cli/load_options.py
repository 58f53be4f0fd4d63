"""The arguments that set `simulate`'s client behaviour and latency targets."""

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
        "the median pause between a generated agent's turns; by default "
        f"{coding_agents.PAUSE_S:g}",
    )
    seconds(
        "--duration",
        0.001,
        "how long to measure; clients repeat sessions to fill that time",
    )
    seconds("--warm-up", 0, "how long to run before measuring starts")
    seconds("--longest-pause", 0, "the cap on the pause between a session's turns")
    seconds(
        "--client-timeout",
        0.001,
        "how long a client waits for a first token before it gives up the try",
    )
    seconds(
        "--idle-timeout",
        0.001,
        "like --client-timeout, but reset by any data, including the flag's "
        "keep-alives",
    )
    add(
        "--tries",
        type=number(int, 1, 20),
        help="how many times a client tries a turn before its session fails; by "
        "default a client tries once and continues with the next turn",
    )
    add(
        "--seed",
        type=int,
        default=0,
        help="the random seed for generated agents, the order of sessions and random "
        "routing",
    )


def add_target_arguments(add: Add) -> None:
    add(
        "--first-token-target",
        type=number(float, 0),
        metavar="SECONDS",
        help="find the most clients, or else the highest rate, at which each side "
        "meets this time to first token",
    )
    add(
        "--inter-token-target",
        type=number(float, 0),
        metavar="MS",
        help="like --first-token-target, for the time between tokens; both may be "
        "given",
    )
    add(
        "--percentile",
        type=number(float, 1),
        default=90.0,
        help="the percentage of requests, and of clients, that must meet the target",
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
    """Returns a load for each combination of --clients and --rate.

    An unset option defaults to `coding_agents.LOAD` for generated agents, and to no
    limit for traces.
    """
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
