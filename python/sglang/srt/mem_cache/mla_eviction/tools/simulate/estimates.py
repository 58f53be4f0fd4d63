"""Rough estimates for a closed loop, from the trace's means and with no simulation."""

from __future__ import annotations

from statistics import fmean

from ..traces.trace import count_blocks
from .hardware import Work, step_seconds
from .scenario import Scenario

# While clients join, their first prompts take this share of the server's time.
_JOINING_SHARE = 0.5


def ramp_s(scenario: Scenario) -> float:
    """Returns an interval between clients' starts at which prefills do not queue up.

    This assumes that all ranks prefill at once. Under DP attention a rank often
    prefills alone and stalls the others, so a long ramp can still build a backlog.
    """
    context = _context_tokens(scenario)
    return _work_s(scenario, Work(prefills=[(0, context)])) / _JOINING_SHARE


def likely_clients(scenario: Scenario, cached_tokens: int) -> int:
    """Estimates the server's capacity in clients.

    That is the lesser of the clients whose contexts fit in `cached_tokens` per rank,
    and the clients that saturate the GPUs.
    """
    trace, longest_s = scenario.trace, scenario.load.longest_pause_s
    requests = trace.requests
    prompt = round(fmean(request.input_length for request in requests))
    answer = fmean(request.output_length for request in requests)
    new = min(trace.block_size * count_blocks(trace) // len(requests), prompt)
    # `busy_s` is the GPU time that a turn uses exclusively. `free_s` overlaps with
    # other turns: the pause, and the fixed cost of each decode pass.
    busy_s = _work_s(scenario, Work(prefills=[(prompt - new, prompt)]))
    busy_s += answer * _work_s(scenario, Work(decodes=[prompt]))
    free_s = fmean(min((r.delay_ms or 0) / 1e3, longest_s) for r in requests)
    free_s += answer * _pass_s(scenario, Work())
    fitting = scenario.ranks * (cached_tokens // _context_tokens(scenario))
    return max(1, round(min(fitting, 1 + free_s / max(busy_s, 1e-9))))


def _context_tokens(scenario: Scenario) -> int:
    """Averages the main agents' prompts, since a client keeps its main context while a
    sub-agent with a shorter context runs."""
    requests = scenario.trace.requests
    mains = [request for request in requests if request.parent is None] or requests
    return round(fmean(request.input_length for request in mains))


def _pass_s(scenario: Scenario, work: Work) -> float:
    """Times a pass in which every rank does `work`."""
    hardware, ranks = scenario.node.hardware, scenario.attn_dp_size
    return step_seconds(
        hardware, scenario.costs(), scenario.speculation, ranks, [work] * ranks
    )


def _work_s(scenario: Scenario, work: Work) -> float:
    """Returns the server time that `work` adds to an empty pass of the same kind."""
    empty = Work(prefills=[(0, 0)] * len(work.prefills))
    return (_pass_s(scenario, work) - _pass_s(scenario, empty)) / scenario.ranks
