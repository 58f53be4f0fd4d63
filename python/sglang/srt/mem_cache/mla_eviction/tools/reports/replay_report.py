"""The tables and the plot of `replay`."""

from collections.abc import Sequence
from pathlib import Path

from ...observe.lengths import LENGTH_CLASSES
from ..replay.results import CacheResult, ReplayFigures, ReplayResult
from ..replay.scenario import POLICIES
from ..simulate.hardware import NODE_GPUS
from .tables import as_cell, format_columns, short_number


def describe(results: Sequence[ReplayResult]) -> str:
    first, parts = results[0], []
    text = f"The pool is one data-parallel rank's. GiB are in {first.kv_dtype}."
    if first.write_policy:
        text += (
            " Hits count both tiers, and the host tier's write policy is "
            f"{first.write_policy}."
        )
        text += f" {_host_copies(results)}"
    if len(first.caches) > 1:
        parts += ["Each cache:", _cache_table(results)]
        parts += [f"The total of {len(first.caches)} caches, with their mean size:"]
    return "\n\n".join([text, *parts, table(results)])


def _host_copies(results: Sequence[ReplayResult]) -> str:
    text = "Each GPU keeps its own copy of its rank's host tier"
    if shared := {r.policy: r for r in results if (r.host_sharing_ranks or 1) > 1}:
        ranks = max(result.host_sharing_ranks or 1 for result in shared.values())
        text += f", but under {' and '.join(shared)} up to {ranks} GPUs share one"
    if reason := next(filter(None, (r.why_host_not_shared for r in results)), None):
        text += f". {'Some' if shared else 'They'} do not share, as {reason}"
    return f"{text}."


def table(results: Sequence[ReplayFigures]) -> str:
    def row(result: ReplayFigures) -> dict[str, str]:
        cells = _name(result) | _savings(result)
        redone = {
            "TFLOPs redone: mean": result.redone_tflops_mean,
            "TFLOPs redone: median": result.redone_tflops_median,
            "TFLOPs redone: p99": result.redone_tflops_p99,
        }
        cells |= {name: short_number(x) for name, x in redone.items() if x is not None}
        cpu = result.cpu_us_per_request
        return cells | {"CPU us/request": "" if cpu is None else f"{cpu:,}"}

    text = format_columns(map(row, results))
    for pool, count in {r.pool_tokens: r.too_large for r in results}.items():
        if count:
            text += f"\nRequests too large for {pool:,} tokens, and left out: {count:,}"
    return f"{text}\n\nFLOPs saved %, by prompt tokens:\n\n{length_table(results)}"


def length_table(results: Sequence[ReplayFigures]) -> str:
    def row(result: ReplayFigures) -> dict[str, str]:
        found = result.by_prompt_length or {}
        return _name(result) | {
            n: f"{found[n].flops_saved_pct:.2f}" if n in found else "" for n in names
        }

    seen = {name for result in results for name in result.by_prompt_length or ()}
    names = [name for name in LENGTH_CLASSES if name in seen]
    return format_columns(map(row, results))


def _cache_table(results: Sequence[ReplayResult]) -> str:
    def row(fleet: ReplayResult, cache: CacheResult) -> dict[str, str]:
        cells = {"Trace": as_cell(cache.trace)} if several else {}
        if fleet.routing:
            cells |= {"Routing": fleet.routing, "Replica": str(cache.replica)}
        requests = {"Requests": f"{cache.requests:,}"}
        return cells | _name(cache) | requests | _savings(cache)

    several = len({cache.trace for cache in results[0].caches}) > 1
    return format_columns(row(f, cache) for f in results for cache in f.caches)


def _name(result: ReplayFigures) -> dict[str, str]:
    cells = {}
    if isinstance(result, ReplayResult) and result.routing:
        cells["Routing"] = result.routing
    cells["Pool tokens"] = f"{result.pool_tokens:,}"
    cells["Pool GiB"] = short_number(result.pool_gib)
    if result.host_tokens and (gib := result.host_gib_per_gpu):
        cells["Host tokens"] = f"{result.host_tokens:,}"
        cells["Host GiB per GPU"] = short_number(gib)
        # A replay is not told how many GPUs a server has, so it shows the usual node.
        cells[f"Host GiB of {NODE_GPUS} GPUs"] = short_number(NODE_GPUS * gib)
    return cells | {"Policy": result.policy}


def _savings(result: ReplayFigures) -> dict[str, str]:
    if result.hit_pct is None:
        return {"Hit %": "out of memory" if result.requests else ""}
    cells = {"Hit %": f"{result.hit_pct:.2f}"}
    if result.host_hit_pct is not None:
        cells["Host hit %"] = f"{result.host_hit_pct:.2f}"
    return cells | {"FLOPs saved %": f"{result.flops_saved_pct:.2f}"}


def plot(results_by_trace: dict[str, list[ReplayFigures]], path: Path) -> None:
    """Plots saved compute against pool size, with one panel per trace."""
    from matplotlib.figure import Figure

    count = len(results_by_trace)
    figure = Figure(figsize=(4.2 * count + 1.6, 4), layout="constrained")
    panels = figure.subplots(1, count, squeeze=False)[0]
    lines = {}
    for panel, (title, results) in zip(panels, results_by_trace.items(), strict=True):
        for name in dict.fromkeys(result.policy for result in results):
            points = sorted(
                (r.pool_tokens, r.flops_saved_pct)
                for r in results
                if r.policy == name and r.flops_saved_pct is not None
            )
            if points:
                (lines[name],) = panel.plot(
                    *zip(*points, strict=True),
                    "o--" if name in ("clairvoyant", "never-evict") else "o-",
                    color=f"C{list(POLICIES).index(name)}",
                    linewidth=3 if name == "ours" else 1,
                    markersize=4,
                )
        panel.set_title(title, parse_math=False)
        panel.set_xlabel("Pool tokens of one data-parallel rank")
        panel.set(ylabel="Prefill FLOPs saved, %", ylim=(0, None))
    figure.legend(lines.values(), lines.keys(), loc="outside right upper")
    figure.savefig(path, dpi=100)
