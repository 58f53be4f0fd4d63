"""Serves traces with stock SGLang and with the flag, in simulated time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import msgspec

from ..workers import Progress, run_in_workers
from .figures import Summary, summarize
from .load_search import LoadSearch
from .scenario import Scenario
from .server import SimulatedServer
from .sessions import trees_of
from .target import Target

# A search for a rate stays within this factor of where it began.
_RATE_RANGE = 1024
# In a timed run, sessions are sent again for as many clients as this.
_MOST_CLIENTS = 4096
# Progress and the target are looked at once in this many passes.
_CHECK_EVERY_PASSES = 64


class SimulationResult(Summary, kw_only=True):
    trace: str
    policy: str
    pool_tokens: int
    pool_gib: float
    host_tokens: int
    # The GPUs that map each copy of that tier, and under the flag why it is only one.
    host_sharing_ranks: int
    why_host_not_shared: str | None
    # Over all copies.
    total_host_gib: float
    rate: float
    clients: int | None
    # Requests that do not fit the pool or the context. They are not sent.
    too_large: int
    ranks: int
    gpus: int


class MaxLoad(msgspec.Struct, kw_only=True):
    """The highest load at which each side meets the target, or None if none does."""

    trace: str
    pool_tokens: int
    # "clients" or "rate".
    load: str
    lru: float | None
    ours: float | None
    # The sides that met it at the highest load that could be tried.
    never_missed: list[str]
    # Ours over stock's, if both limits were found.
    ratio: float | None


def start(scenario: Scenario) -> SimulatedServer:
    """Builds the server. Call it only in a worker, as it changes SGLang's globals."""
    return SimulatedServer(scenario)


def run(
    scenarios: Sequence[Scenario], jobs: int | None = None
) -> list[SimulationResult]:
    """Simulates each scenario in a new process, and leaves this one as it was."""
    _load_models(scenarios)
    return run_in_workers(run_here, scenarios, jobs)


def run_here(scenario: Scenario, progress: Progress) -> SimulationResult:
    """The work of one of `run`'s workers, for a caller that starts its own."""
    return _result(scenario, _serve(scenario, progress))


def find_max_loads(
    pairs: Sequence[Sequence[Scenario]], target: Target, jobs: int | None = None
) -> tuple[list[MaxLoad], list[SimulationResult]]:
    """Searches for the capacity of each (stock, ours) pair. Also returns the runs that
    met the target on the way."""
    scenarios = list(itertools.chain.from_iterable(pairs))
    _load_models(scenarios)
    searches = [(scenario, _search_for(scenario)) for scenario in scenarios]

    def attempt(scenario: Scenario, progress: Progress) -> SimulationResult | None:
        server = _serve(scenario, progress, target)
        is_met = target.is_met(server.clients.timeline)
        return _result(scenario, server) if is_met else None

    runs: list[tuple[LoadSearch, SimulationResult]] = []
    while going := [(_at_load(base, s.next), s) for base, s in searches if s.next]:
        results = run_in_workers(attempt, [trial for trial, _ in going], jobs)
        for (_, search), result in zip(going, results, strict=True):
            search.record(result.turns_per_min if result else None)
            if result:
                runs.append((search, result))
    met = [
        result
        for search, result in runs
        if _load_of(result) <= (search.highest_met or 0)
    ]
    sides = zip(searches[::2], searches[1::2], strict=True)
    return [_compare(base, lru, ours) for (base, lru), (_, ours) in sides], met


def _load_models(scenarios: Sequence[Scenario]) -> None:
    """Fills the cache of model configs, which the workers inherit."""
    for scenario in scenarios:
        scenario.costs()


def _serve(
    scenario: Scenario, progress: Progress, target: Target | None = None
) -> SimulatedServer:
    """Runs a server to the end of its load, or until `target` is out of reach."""
    server = start(scenario)
    timeline = server.clients.timeline
    count, calls = len(timeline.sent_s), itertools.count()
    # A timed run does not know how many requests it will have.
    is_timed = scenario.load.duration_s is not None

    def should_stop() -> bool:
        if next(calls) % _CHECK_EVERY_PASSES:
            return False
        progress(server.clients.share_done(server.node.now_s))
        timeline.now_s = server.node.now_s
        return (
            not is_timed
            and target is not None
            and target.is_out_of_reach(timeline, count)
        )

    server.run(should_stop)
    server.check_features()
    return server


def _result(scenario: Scenario, server: SimulatedServer) -> SimulationResult:
    costs, gpus = scenario.costs(), scenario.replicas * scenario.gpus_per_replica
    summary = summarize(server.clients.timeline, costs.prefill, gpus)
    pool_tokens = server.scheduler.max_total_num_tokens
    host = server.scheduler.tree_cache.cache_controller
    host_tokens = host.mem_pool_host.size if host else 0
    host_copies = gpus / server.sharing.ranks
    return SimulationResult(
        **msgspec.structs.asdict(summary),
        trace=scenario.trace.name,
        policy=scenario.policy,
        pool_tokens=pool_tokens,
        pool_gib=pool_tokens * costs.bytes_per_token / 2**30,
        host_tokens=host_tokens,
        host_sharing_ranks=server.sharing.ranks,
        why_host_not_shared=server.sharing.reason,
        total_host_gib=host_copies * host_tokens * costs.bytes_per_token / 2**30,
        rate=scenario.load.rate,
        clients=scenario.load.clients,
        ranks=scenario.ranks,
        gpus=gpus,
        too_large=server.too_large,
    )


def _search_for(scenario: Scenario) -> LoadSearch:
    load = scenario.load
    if load.clients is None:
        least, most = load.rate / _RATE_RANGE, load.rate * _RATE_RANGE
        return LoadSearch(load.rate, least, most, is_integer=False)
    sessions = len(trees_of(scenario.trace.requests))
    most = sessions if load.duration_s is None else _MOST_CLIENTS
    return LoadSearch(load.clients, 1, most, is_integer=True)


def _load_of(result: SimulationResult) -> float:
    return result.rate if result.clients is None else result.clients


def _at_load(scenario: Scenario, value: float) -> Scenario:
    load = scenario.load
    field = {"rate": value} if load.clients is None else {"clients": int(value)}
    return scenario.replace(load=msgspec.structs.replace(load, **field))


def _compare(scenario: Scenario, lru: LoadSearch, ours: LoadSearch) -> MaxLoad:
    unbounded = [
        name for name, s in (("lru", lru), ("ours", ours)) if s.lowest_missed is None
    ]
    return MaxLoad(
        trace=scenario.trace.name,
        pool_tokens=scenario.pool_tokens - scenario.pool_tokens % scenario.page_size,
        load="rate" if scenario.load.clients is None else "clients",
        lru=lru.highest_met,
        ours=ours.highest_met,
        never_missed=unbounded,
        ratio=ours.highest_met / lru.highest_met
        if lru.highest_met and ours.highest_met and not unbounded
        else None,
    )
