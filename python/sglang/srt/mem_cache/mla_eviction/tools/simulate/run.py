"""Serves traces with stock SGLang and with the flag, in simulated time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import msgspec

from ...config import CONFIG_FLAG, FLAG
from ..sizing.model_config import load_mla_model
from ..sizing.sizes import Kernels, model_costs
from ..workers import Progress, run_cells
from .figures import Summary, summarize
from .hardware import ModelCosts
from .load_search import Search
from .server import Setup, SimulatedServer
from .sessions import trees_of
from .target import Target

# A search for a rate stays within this factor of where it began.
_RATE_RANGE = 1024
# In a timed run, sessions are played again for as many clients as this.
_MOST_CLIENTS = 4096
# Progress and the target are looked at once in this many passes.
_WATCH_PASSES = 64


class Cell(msgspec.Struct, frozen=True):
    """One run. It is `ours` if its flags have ours."""

    setup: Setup
    model_path: str
    kv_dtype: str = "bf16"
    kernels: Kernels = Kernels()

    def costs(self) -> ModelCosts:
        return model_costs(self.model_path, self.kv_dtype, self.kernels)

    @property
    def policy(self) -> str:
        return "ours" if FLAG in self.setup.flags else "lru"

    def changed(self, **fields: object) -> Cell:
        setup = msgspec.structs.replace(self.setup, **fields)
        return msgspec.structs.replace(self, setup=setup)


class Result(Summary, kw_only=True):
    trace: str
    policy: str
    pool_tokens: int
    pool_gib: float
    host_tokens: int
    # Over all GPUs, each of which keeps its own copy of its rank's host tier.
    total_host_gib: float
    rate: float
    clients: int | None
    # Requests that do not fit the pool or the context. They are not sent.
    too_large: int
    ranks: int
    gpus: int


class Capacity(msgspec.Struct, kw_only=True):
    """The highest load at which each side holds the target, or None if none does."""

    trace: str
    pool_tokens: int
    # "clients" or "rate".
    load: str
    lru: float | None
    ours: float | None
    # The sides that held at the highest load that could be tried.
    never_missed: list[str]
    # Ours over stock's, if both limits were found.
    ratio: float | None


def both_sides(stock: Cell, config: str | None = None) -> list[Cell]:
    ours = (FLAG,) if config is None else (FLAG, f"{CONFIG_FLAG}={config}")
    return [stock, stock.changed(flags=(*stock.setup.flags, *ours))]


def start(cell: Cell) -> SimulatedServer:
    """Only in a process of its own, such as a worker of `run_cells`."""
    return SimulatedServer(cell.setup, load_mla_model(cell.model_path), cell.costs())


def simulate(cells: Sequence[Cell], jobs: int | None = None) -> list[Result]:
    """Each cell in a new process. This one is left as it was."""
    _load_models(cells)
    return [result for result in run_cells(_serve, cells, jobs) if result]


def find_capacities(
    pairs: Sequence[Sequence[Cell]], target: Target, jobs: int | None = None
) -> tuple[list[Capacity], list[Result]]:
    """For each pair from `both_sides`, and the runs that held the target on the way."""
    cells = list(itertools.chain.from_iterable(pairs))
    _load_models(cells)
    searches = [_search_for(cell) for cell in cells]
    runs: list[tuple[Search, Result]] = []
    while going := [(c, s) for c, s in zip(cells, searches, strict=True) if s.next]:
        trials = [_at_load(cell, search.next) for cell, search in going if search.next]
        outcomes = run_cells(functools.partial(_serve, target=target), trials, jobs)
        for (_, search), result in zip(going, outcomes, strict=True):
            search.record(result.turns_per_min if result else None)
            if result:
                runs.append((search, result))
    results = [run for search, run in runs if _load_of(run) <= (search.holds or 0)]
    sides = zip(cells[::2], searches[::2], searches[1::2], strict=True)
    return list(itertools.starmap(_compare, sides)), results


def _load_models(cells: Sequence[Cell]) -> None:
    """Once, and not in each worker."""
    for cell in cells:
        cell.costs()


def _serve(
    cell: Cell, progress: Progress, target: Target | None = None
) -> Result | None:
    """None as soon as the target is missed."""
    server, setup = start(cell), cell.setup
    timeline, cache = server.clients.timeline, server.scheduler.tree_cache
    count, calls = len(timeline.sent_s), itertools.count()

    is_timed = setup.load.duration_s is not None

    def watch() -> bool:
        if next(calls) % _WATCH_PASSES:
            return False
        progress(server.clients.share_done(server.node.now_s))
        # A timed run does not know how many requests it will have.
        timeline.now_s = server.node.now_s
        return (
            not is_timed
            and target is not None
            and target.is_out_of_reach(timeline, count)
        )

    server.run(watch)
    server.check_parts()
    if target is not None and not target.is_held(timeline):
        return None
    costs = cell.costs()
    gpus = setup.replicas * setup.gpus_per_replica
    pool_tokens, host = server.scheduler.max_total_num_tokens, cache.cache_controller
    host_tokens = host.mem_pool_host.size if host else 0
    return Result(
        **msgspec.structs.asdict(summarize(timeline, costs.prefill, gpus)),
        trace=setup.trace.name,
        policy=cell.policy,
        pool_tokens=pool_tokens,
        pool_gib=pool_tokens * costs.bytes_per_token / 2**30,
        host_tokens=host_tokens,
        total_host_gib=gpus * host_tokens * costs.bytes_per_token / 2**30,
        rate=setup.load.rate,
        clients=setup.load.clients,
        ranks=setup.ranks,
        gpus=gpus,
        too_large=len(setup.trace.requests) - count,
    )


def _search_for(cell: Cell) -> Search:
    load = cell.setup.load
    if load.clients is None:
        least, most = load.rate / _RATE_RANGE, load.rate * _RATE_RANGE
        return Search(load.rate, least, most, whole=False)
    sessions = len(trees_of(cell.setup.trace.requests))
    most = sessions if load.duration_s is None else _MOST_CLIENTS
    return Search(load.clients, 1, most, whole=True)


def _load_of(result: Result) -> float:
    return result.rate if result.clients is None else result.clients


def _at_load(cell: Cell, value: float) -> Cell:
    load = cell.setup.load
    field = {"rate": value} if load.clients is None else {"clients": int(value)}
    return cell.changed(load=msgspec.structs.replace(load, **field))


def _compare(cell: Cell, lru: Search, ours: Search) -> Capacity:
    setup = cell.setup
    unbounded = [name for name, s in (("lru", lru), ("ours", ours)) if s.fails is None]
    return Capacity(
        trace=setup.trace.name,
        pool_tokens=setup.pool_tokens - setup.pool_tokens % setup.page_size,
        load="rate" if setup.load.clients is None else "clients",
        lru=lru.holds,
        ours=ours.holds,
        never_missed=unbounded,
        ratio=ours.holds / lru.holds
        if lru.holds and ours.holds and not unbounded
        else None,
    )
