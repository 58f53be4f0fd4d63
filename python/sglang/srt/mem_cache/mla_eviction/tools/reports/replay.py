"""The table and the picture of `replay`."""

from collections.abc import Sequence
from pathlib import Path

from ...sim.replay import POLICIES, Result
from ...traces.lengths import LENGTH_CLASSES
from .tables import format_table


def table(results: Sequence[Result]) -> str:
    def row(result: Result) -> list[str]:
        start = [f"{result.pool_tokens:,}", result.policy]
        if result.hit_pct is None:
            return [*start, "out of memory", *[""] * 5]
        cpu = result.cpu_us_per_request
        redone = (
            result.redone_tflops_mean,
            result.redone_tflops_median,
            result.redone_tflops_p99,
        )
        return [
            *start,
            f"{result.hit_pct:.2f}",
            f"{result.flops_saved_pct:.2f}",
            *(f"{x:,.0f}" if x and x >= 100 else f"{x:.3g}" for x in redone),
            "" if cpu is None else f"{cpu:,}",
        ]

    header = ["Pool tokens", "Policy", "Hit %", "FLOPs saved %", "TFLOPs redone: mean"]
    text = format_table([*header, "median", "p99", "CPU us/request"], map(row, results))
    for pool, count in {r.pool_tokens: r.too_large for r in results}.items():
        if count:
            text += f"\nRequests too large for {pool:,} tokens, and left out: {count:,}"
    return f"{text}\n\nFLOPs saved %, by prompt tokens:\n\n{length_table(results)}"


def length_table(results: Sequence[Result]) -> str:
    def row(result: Result) -> list[str]:
        found = result.by_prompt_length or {}
        saved = (f"{found[n].flops_saved_pct:.2f}" if n in found else "" for n in names)
        return [f"{result.pool_tokens:,}", result.policy, *saved]

    seen = {name for result in results for name in result.by_prompt_length or ()}
    names = [name for name in LENGTH_CLASSES if name in seen]
    return format_table(["Pool tokens", "Policy", *names], map(row, results))


def plot(results_by_trace: dict[str, list[Result]], path: Path) -> None:
    """Draws saved compute against pool size, with one panel a trace."""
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
        panel.set(xlabel="Pool tokens", ylabel="Prefill FLOPs saved, %", ylim=(0, None))
    figure.legend(lines.values(), lines.keys(), loc="outside right upper")
    figure.savefig(path, dpi=100)
