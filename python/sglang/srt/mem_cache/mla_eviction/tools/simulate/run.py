"""Serves traces with stock SGLang and with the flag, in simulated time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import msgspec

from ...model.capacity import cached_tokens
from ..sizing.nodes import NODE_MEMORY
from ..workers import Progress, run_in_workers
from .estimates import likely_clients
from .figures import Summary, summarize
from .hardware import DEFAULT_NODE
from .load_search import FROM_ESTIMATE, LoadSearch
from .scenario import Scenario
from .server import SimulatedServer
from .sessions import trees_of
from .store import StorageTier
from .target import Target

# A search for a rate stays within this factor of where it began.
_RATE_RANGE = 1024
# The most clients that a search tries in a timed run, where sessions can repeat.
_MOST_CLIENTS = 4096
# Progress is reported, and the target checked, once in this many passes.
_CHECK_EVERY_PASSES = 64
# The usual number of runs in a search, for the progress bar.
_USUAL_RUNS = 6


class SimulationResult(Summary, kw_only=True):
    trace: str
    policy: str
    pool_tokens: int
    pool_gib: float
    host_tokens: int
    # How many GPUs share each copy of the host tier and, if the flag is on but they
    # cannot share, why not.
    host_sharing_ranks: int
    why_host_not_shared: str | None
    # Summed over all copies of the host tier.
    total_host_gib: float
    storage: StorageTier | None
    # Read by all GPUs together, including during the warm-up.
    storage_read_gb: float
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
    # The sides that met the target even at the highest load that could be tried.
    never_missed: list[str]
    # `ours` divided by `lru`, if both limits were found.
    ratio: float | None
    # The GPUs of the simulated server.
    gpus: int
    node_gpus: int = 8

    def nodes_for(self, clients: int) -> dict[str, int | None]:
        """Returns the nodes that each side needs, if `clients` are spread evenly over
        copies of the simulated server."""
        return {
            side: math.ceil(math.ceil(clients / most) * self.gpus / self.node_gpus)
            if most
            else None
            for side, most in (("lru", self.lru), ("ours", self.ours))
        }


def start(scenario: Scenario) -> SimulatedServer:
    """Builds the server. Call it only in a worker, as it changes SGLang's globals."""
    return SimulatedServer(scenario)


def run(
    scenarios: Sequence[Scenario], jobs: int | None = None
) -> list[SimulationResult]:
    """Simulates each scenario in a new process, so this process is not patched."""
    _load_models(scenarios)
    return run_in_workers(run_here, scenarios, jobs)


def run_here(scenario: Scenario, progress: Progress) -> SimulationResult:
    """Simulates one scenario in this process, for a caller with its own workers."""
    return _result(scenario, _serve(scenario, progress))


def find_max_loads(
    pairs: Sequence[Sequence[Scenario]],
    target: Target,
    jobs: int | None = None,
    guesses_clients: bool = False,
) -> tuple[list[MaxLoad], list[SimulationResult]]:
    """Searches for the capacity of each (stock, ours) pair of scenarios.

    Also returns the runs that met the target during the search. A search starts from
    its scenario's load or, in a closed loop with `guesses_clients`, from an estimate.
    """
    scenarios = list(itertools.chain.from_iterable(pairs))
    _load_models(scenarios)
    # Each search has its own worker, so that no search waits for another's runs.
    found = run_in_workers(
        lambda each, progress: _search(each, target, guesses_clients, progress),
        scenarios,
        jobs,
    )
    searches = [search for search, _ in found]
    sides = zip(scenarios[::2], searches[::2], searches[1::2], strict=True)
    return [_compare(*each) for each in sides], [r for _, met in found for r in met]


def _search(
    scenario: Scenario, target: Target, guesses_clients: bool, progress: Progress
) -> tuple[LoadSearch, list[SimulationResult]]:
    """Returns the finished search, and its passing runs up to the capacity found."""

    def attempt(trial: Scenario, own_progress: Progress) -> SimulationResult | None:
        server = _serve(trial, own_progress, target)
        is_met = target.is_met(server.clients.timeline)
        return _result(trial, server) if is_met else None

    search = _search_for(scenario, guesses_clients)
    results: list[SimulationResult | None] = []
    while search.next:
        (result,) = run_in_workers(attempt, [_at_load(scenario, search.next)], jobs=1)
        results.append(result)
        search.record(None if result is None else result.turns_per_min)
        progress(len(results) / max(_USUAL_RUNS, len(results) + 1))
    most = search.highest_met or 0
    return search, [each for each in results if each and _load_of(each) <= most]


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

    def should_stop() -> bool:
        if next(calls) % _CHECK_EVERY_PASSES:
            return False
        progress(server.clients.share_done(server.node.now_s))
        timeline.now_s = server.node.now_s
        if target is None:
            return False
        if scenario.load.duration_s is None:
            return target.is_out_of_reach(timeline, count)
        return target.is_clearly_missed(timeline, scenario.load)

    server.run(should_stop)
    server.check_features()
    return server


def _result(scenario: Scenario, server: SimulatedServer) -> SimulationResult:
    costs, gpus = scenario.costs(), scenario.gpus
    summary = summarize(server.clients.timeline, costs.prefill, gpus)
    pool_tokens = server.scheduler.max_total_num_tokens
    host = server.scheduler.tree_cache.cache_controller
    host_tokens = host.mem_pool_host.size if host else 0
    host_copies = scenario.replicas * scenario.gpus_per_replica / server.sharing.ranks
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
        storage=server.storage,
        storage_read_gb=server.store.read_bytes / 1e9 if server.store else 0.0,
        rate=scenario.load.rate,
        clients=scenario.load.clients,
        ranks=scenario.ranks,
        gpus=gpus,
        too_large=server.too_large,
    )


def _search_for(scenario: Scenario, guesses_clients: bool) -> LoadSearch:
    load = scenario.load
    if load.clients is None:
        least, most = load.rate / _RATE_RANGE, load.rate * _RATE_RANGE
        return LoadSearch(load.rate, least, most, is_integer=False)
    sessions = len(trees_of(scenario.trace.requests))
    most = sessions if load.duration_s is None else _MOST_CLIENTS
    if not guesses_clients:
        return LoadSearch(load.clients, 1, most, is_integer=True)
    (cached,) = run_in_workers(_cached_tokens, [scenario], jobs=1)
    guess = likely_clients(scenario, cached)
    return LoadSearch(guess, 1, most, is_integer=True, strides=FROM_ESTIMATE)


def _cached_tokens(scenario: Scenario, _: Progress) -> int:
    """Builds a server to read its cache size, since flags, a recording and host sharing
    all affect the host tier."""
    scheduler = start(scenario).scheduler
    pool_tokens, host = (
        scheduler.max_total_num_tokens,
        scheduler.tree_cache.cache_controller,
    )
    if host is None:
        return pool_tokens
    return cached_tokens(pool_tokens, host.mem_pool_host.size, host.write_policy)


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
        gpus=scenario.gpus,
        node_gpus=NODE_MEMORY[scenario.kernels.node or DEFAULT_NODE].gpus,
        ratio=ours.highest_met / lru.highest_met
        if lru.highest_met and ours.highest_met and not unbounded
        else None,
    )
