"""Combines traffic, pools and loads into `simulate`'s scenarios. Imports SGLang."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Sequence

import msgspec

from ..simulate.clients import Load
from ..simulate.estimates import ramp_s
from ..simulate.flags import LaunchLine
from ..simulate.scenario import Scenario
from ..sizing.launch_plan import LaunchPlan
from ..sizing.model_config import load_mla_model
from ..traces.conversations import with_sessions
from ..traces.trace import Trace
from ..workloads.coding_agents import PAUSE_S, coding_agents
from .inputs import pool_sizes, read_traces
from .launch_options import (
    check_dcp_is_allowed,
    estimate_server,
    estimated_scenario,
    read_launch_line,
    stock_scenario,
    warn_of_ignored,
)
from .load_options import loads_of, target_of

logger = logging.getLogger(__name__)


def scenarios_of(
    options: argparse.Namespace, sglang_flags: Sequence[str]
) -> tuple[list[list[Scenario]], LaunchPlan | None]:
    """Returns a pair of scenarios for each run: stock, and with the flag.

    Also returns the server's estimated sizes, or None if the pool size was given or
    recorded.
    """
    line = read_launch_line(options, sglang_flags)
    traces = read_traces(options) if options.traces else []
    traces = [_with_clients(t) if _is_closed(options, t) else t for t in traces]
    plan = None
    if not options.pool_tokens and not (traces and all(t.server for t in traces)):
        plan = estimate_server(options, line)
    elif options.host_ram_gb:
        raise ValueError("--host-ram-gb counts only where the pool is estimated.")
    elif line.given.dcp_size > 1:
        check_dcp_is_allowed(options, line)
    warn_of_ignored(line, is_estimated=plan is not None)
    if not line.given.enable_priority_scheduling:
        _warn_of_priorities(traces)

    def servers(trace: Trace) -> list[Scenario]:
        if plan and not trace.server:
            return [estimated_scenario(options, line, trace, plan)]
        sizes = pool_sizes(options, trace)
        return [stock_scenario(options, line, trace, size) for size in sizes]

    stock = [
        _under(load, server, _is_closed(options, trace))
        for trace in traces or [_generated(options, line, plan)]
        for server in servers(trace)
        for load in loads_of(options)
    ]
    return [[s, s.with_plugin(options.mla_eviction_config)] for s in stock], plan


def _warn_of_priorities(traces: Sequence[Trace]) -> None:
    for trace in traces:
        if len({request.priority for request in trace.requests}) > 1:
            logger.warning(
                "%s has priorities, which do not order the queue without "
                "--enable-priority-scheduling. Pass it if your server has it.",
                trace.name,
            )


def _generated(
    options: argparse.Namespace, line: LaunchLine, plan: LaunchPlan | None
) -> Trace:
    context = (
        line.given.context_length or load_mla_model(options.model_path).context_len
    )
    window_tokens = plan.window_tokens if plan else min(context, *options.pool_tokens)
    pause_s = PAUSE_S if options.pause is None else options.pause
    return coding_agents(window_tokens, options.context_tokens, pause_s, options.seed)


def _is_closed(options: argparse.Namespace, trace: Trace) -> bool:
    """Whether to run the trace as a closed loop. Raises ValueError if it has no
    timestamps, and no option gives a number of clients or a target."""
    if options.clients or options.agents:
        return True
    if not (trace.has_timestamps or target_of(options)):
        raise ValueError(
            f"{trace.name} has no timestamps. Pass --clients, with how many of its "
            "sessions run at a time."
        )
    return not trace.has_timestamps


def _with_clients(trace: Trace) -> Trace:
    """Gives a trace the sessions that a closed loop needs."""
    if trace.has_timestamps:
        has_delays = any(request.delay_ms is not None for request in trace.requests)
        return trace if has_delays else with_sessions(trace)
    # Nothing else would send a request that belongs to no session.
    requests = [
        msgspec.structs.replace(r, session=-1 - index) if r.session is None else r
        for index, r in enumerate(trace.requests)
    ]
    return msgspec.structs.replace(trace, requests=requests)


def _under(load: Load, server: Scenario, is_closed: bool) -> Scenario:
    """Applies `load` to `server`. A closed loop with no client count gets one client,
    until a capacity search sets the count."""
    if server.storage.is_drained and not (is_closed and load.duration_s):
        raise ValueError(
            "--storage-drained needs --clients and --duration, since only then do "
            "clients join sessions that are under way."
        )
    load = msgspec.structs.replace(
        load,
        clients=(load.clients or 1) if is_closed else None,
        ramp_s=ramp_s(server) if load.warms_up_after_ramp else 0.0,
    )
    return server.replace(load=load)
