"""The tables and the plot of `simulate`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec

from ...observe.lengths import LENGTH_CLASSES
from ..simulate.figures import Figures
from ..simulate.hardware import Hardware, Speculation
from ..simulate.run import MaxLoad, SimulationResult
from ..simulate.target import Target
from ..sizing.launch_plan import LaunchPlan
from .tables import SIDES, as_cell, format_table, short_number

_TIMES: dict[str, Callable[[Figures], float]] = {
    "Mean first token, s": lambda figures: figures.first_token_s,
    "Median first token, s": lambda figures: figures.first_token_median_s,
    "p99 first token, s": lambda figures: figures.first_token_p99_s,
    "Longest first token, s": lambda figures: figures.first_token_max_s,
    "Turn, s": lambda figures: figures.turn_s,
}


def describe(
    hardware: Hardware,
    speculation: Speculation,
    results: Sequence[SimulationResult],
    target: Target | None = None,
    capacities: Sequence[MaxLoad] = (),
    plan: LaunchPlan | None = None,
) -> str:
    figures = msgspec.structs.asdict(hardware).items()
    named = (f"{name} {value:g}" for name, value in figures if value)
    parts = [
        "Simulated: SGLang's scheduler, with estimated pass times. Compare the two "
        "sides, and quote neither alone.\n"
        f"Hardware: {', '.join(named)}"
    ]
    if speculation != Speculation():
        parts[0] += (
            f"\nSpeculation, in each pass: draft steps {speculation.draft_steps}, "
            f"tokens verified {speculation.verified_tokens}, tokens gained "
            f"{speculation.acceptance_length:g}"
        )
    if plan is not None:
        parts[0] += (
            f"\nThe pool is estimated as by `plan`, for TP{plan.tp_size} with KV in "
            f"{plan.kv_dtype}. The weights ({plan.quantization}) take "
            f"{plan.weights_gib:.1f} GiB a GPU, and leave {plan.pool_tokens:,} tokens."
        )
    for (trace, _), runs in _by_pool(results).items():
        parts += [
            f"{as_cell(trace)}: {_pools(runs[0])}" + "".join(_host_tiers(runs)),
            _main_table(runs) + "".join(dict.fromkeys(_remarks(runs))),
            _throughput_table(runs),
            "By prompt tokens:",
            _length_table(runs),
        ]
    if target is not None:
        limits = [
            text.format(value)
            for text, value in (
                ("a first token within {:g} s", target.first_token_s),
                ("a token every {:g} ms", target.inter_token_ms),
            )
            if value is not None
        ]
        parts += [
            f"The highest simulated load at which {target.percentile:g}% of requests "
            f"and of clients get {' and '.join(limits)}, and no client goes unserved:",
            _capacity_table(capacities),
        ]
    return "\n\n".join(parts)


def describe_nodes(agents: int, node_gpus: int, capacities: Sequence[MaxLoad]) -> str:
    def row(found: MaxLoad) -> list[str]:
        counts = (
            "none holds"
            if nodes is None
            else "at most " * (side in found.never_missed) + f"{nodes:,}"
            for side, nodes in found.nodes_for(agents).items()
        )
        return [as_cell(found.trace), f"{found.pool_tokens:,}", *counts]

    table = format_table(
        ["Trace", "Pool tokens", SIDES["lru"], SIDES["ours"]], map(row, capacities)
    )
    return (
        f"Nodes of {node_gpus} GPUs for {agents:,} agents, by that simulation. This "
        "assumes a router that spreads sessions evenly, and keeps each on one node:"
        f"\n\n{table}"
    )


def _by_pool(
    results: Sequence[SimulationResult],
) -> dict[tuple[str, int], list[SimulationResult]]:
    groups: dict[tuple[str, int], list[SimulationResult]] = {}
    for result in results:
        groups.setdefault((result.trace, result.pool_tokens), []).append(result)
    for runs in groups.values():
        runs.sort(key=lambda run: (run.clients or 0, run.rate, run.policy))
    return groups


def _size(tokens: int, run: SimulationResult) -> str:
    gib = tokens * run.pool_gib / run.pool_tokens
    return f"{tokens:,} tokens ({short_number(gib)} GiB)"


def _pools(run: SimulationResult) -> str:
    ranks = "one data-parallel rank"
    if run.ranks > 1:
        ranks = f"{run.ranks} data-parallel ranks, each"
    return f"{ranks} with a pool of {_size(run.pool_tokens, run)}"


def _host_tiers(runs: Sequence[SimulationResult]) -> Iterable[str]:
    for run in {run.policy: run for run in runs if run.host_tokens}.values():
        copies = "Each GPU has its own copy"
        if run.host_sharing_ranks > 1:
            copies = f"{run.host_sharing_ranks} GPUs share each copy"
        gib = short_number(run.total_host_gib)
        yield (
            f"\n{SIDES[run.policy]}: {_size(run.host_tokens, run)} on the host. "
            f"{copies}, so the copies take {gib} GiB of host memory."
        )
        if run.why_host_not_shared:
            yield f" They do not share, as {run.why_host_not_shared}."
    if (tier := runs[0].storage) is not None:
        start = "with the clients' contexts" if tier.is_drained else "empty"
        yield (
            f"\nStorage holds {tier.size_gb:,g} GB, moves {tier.gb_s:g} GB/s with "
            f"{tier.latency_ms:g} ms for each batch of pages, and starts {start}. "
            "Each copy of the host tier reads a page from storage for itself."
        )


def _name(run: SimulationResult) -> list[str]:
    load = [] if run.clients is None else [f"{run.clients:,} clients"]
    if run.clients is None or run.rate != 1:
        load.append(f"rate {short_number(run.rate)}")
    return [", ".join(load), SIDES[run.policy]]


def _cells(figures: Figures) -> list[str]:
    times = (short_number(read(figures)) for read in _TIMES.values())
    return [*times, f"{figures.flops_saved_pct:.1f}"]


def _main_table(runs: Sequence[SimulationResult]) -> str:
    rows = (
        [*_name(run), *_cells(run), short_number(run.turns_per_min)] for run in runs
    )
    header = ["Load", "Side", *_TIMES, "Prefill saved %", "Turns a minute"]
    return format_table(header, rows)


def _throughput_table(runs: Sequence[SimulationResult]) -> str:
    rows = (
        [
            *_name(run),
            *map(
                short_number,
                (run.tokens_per_s_per_gpu, run.output_tokens_per_s_per_gpu),
            ),
            f"{run.hit_pct:.1f}",
            "" if run.inter_token_ms is None else short_number(run.inter_token_ms),
            f"{run.failed_sessions:,}",
            f"{run.broken_sessions:,}",
            f"{run.unserved_clients:,}",
        ]
        for run in runs
    )
    header = [
        "Load",
        "Side",
        "Tokens a second a GPU",
        "Output tokens a second a GPU",
        "Tokens hit %",
    ]
    header += (
        "Inter-token ms",
        "Failed sessions",
        "Sessions failed after a served turn",
        "Clients never served",
    )
    return format_table(header, rows)


def _remarks(runs: Sequence[SimulationResult]) -> Iterable[str]:
    for run in runs:
        if run.too_large:
            yield f"\nToo large for the pool or context, left out: {run.too_large:,}"
        if run.aborted:
            name = ", ".join(_name(run))
            yield f"\nAborted or timed out, left out ({name}): {run.aborted:,}"


def _length_table(runs: Sequence[SimulationResult]) -> str:
    rows = (
        [length, *_name(run), f"{figures.requests:,}", *_cells(figures)]
        for length in LENGTH_CLASSES
        for run in runs
        if (figures := run.by_prompt_length.get(length))
    )
    header = ["Prompt tokens", "Load", "Side", "Requests", *_TIMES, "Prefill saved %"]
    return format_table(header, rows)


def _capacity_table(capacities: Sequence[MaxLoad]) -> str:
    def row(found: MaxLoad) -> list[str]:
        def limit(side: str, load: float | None) -> str:
            bound = "at least " if side in found.never_missed else ""
            return "none" if load is None else bound + short_number(load)

        return [
            *(as_cell(found.trace), f"{found.pool_tokens:,}", found.load),
            *(limit("lru", found.lru), limit("ours", found.ours)),
            "" if found.ratio is None else f"{found.ratio:.2f}",
        ]

    header = [
        "Trace",
        "Pool tokens",
        "Load",
        SIDES["lru"],
        SIDES["ours"],
        "Ratio of the flag to stock",
    ]
    return format_table(header, map(row, capacities))


def plot(results: Sequence[SimulationResult], path: Path) -> None:
    """Draws latency against load, with a row of panels for each trace and pool."""
    from matplotlib.figure import Figure

    groups = _by_pool(results)
    if not groups:
        raise ValueError("No run held the target, so there is nothing to plot.")
    figure = Figure(figsize=(12, 3.6 * len(groups)), layout="constrained")
    rows = figure.subfigures(len(groups), squeeze=False)[:, 0]
    times = {
        "Median first token": _TIMES["Median first token, s"],
        "p99 first token": _TIMES["p99 first token, s"],
        "Mean turn": _TIMES["Turn, s"],
    }
    for row, ((trace, _), runs) in zip(rows, groups.items(), strict=True):
        row.suptitle(
            f"Simulated. {as_cell(trace)}: {_pools(runs[0])}", parse_math=False
        )
        load, lines = _lines(runs)
        for panel, (time, read) in zip(row.subplots(1, 3), times.items(), strict=True):
            for name, points in lines.items():
                loads = [getattr(run, load) for run in points]
                panel.plot(loads, list(map(read, points)), "o-", label=name)
            panel.set(xlabel=load.capitalize(), ylabel=f"{time}, s", ylim=(0, None))
        panel.legend()
    figure.savefig(path, dpi=100)


def _lines(
    runs: Sequence[SimulationResult],
) -> tuple[str, dict[str, list[SimulationResult]]]:
    """Returns the field that goes on the x axis, and the runs of each line."""
    rates, clients = {run.rate for run in runs}, {run.clients for run in runs}
    by_clients = None not in clients and len(clients) >= len(rates)
    lines: dict[str, list[SimulationResult]] = {}
    for run in sorted(runs, key=lambda run: run.policy):
        name = SIDES[run.policy]
        if len(rates) > 1 and len(clients) > 1:
            name += f", rate {run.rate:g}" if by_clients else f", {run.clients} clients"
        lines.setdefault(name, []).append(run)
    return "clients" if by_clients else "rate", lines
