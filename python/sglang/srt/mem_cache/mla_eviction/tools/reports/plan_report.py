"""The text of `plan`."""

from collections.abc import Iterator

from . import Json
from .tables import SIDES, format_columns, format_table, short_number


def describe(report: Json) -> str:
    if not report["active"]:
        return f"The flag would not be active: {report['reason'].rstrip('.')}."
    return _node(report) if "layouts" in report else _latents(report)


def _latents(report: Json) -> str:
    costs = report["flops_per_token_by_depth"]
    by_depth = format_table(
        ["Token depth", "GFLOPs to recompute a token", "Cost relative to depth 0"],
        (
            [f"{int(depth):,}", f"{flops / 1e9:.4g}", f"{flops / costs['0']:.2f}x"]
            for depth, flops in costs.items()
        ),
    )
    note = f"\n{report['layout_note']}" if report["layout_note"] else ""
    return f"""The flag would be active for {report["model"]} with the installed SGLang.

Latent width:             {report["latent_width"]}
Bytes per token:          {report["bytes_per_token"]:,} ({report["kv_dtype"]})
Compression against MHA:  {report["compression_vs_mha"]}x
{f"Tokens in {report['memory_gib']:g} GiB:":26}{report["tokens_that_fit"]:,}

That is one data-parallel rank's pool. Its tensor-parallel GPUs each hold a copy.{note}

{by_depth}"""


def _node(report: Json) -> str:
    fitting = [layout for layout in report["layouts"] if not layout["error"]]
    first = fitting[0]["sizes"]
    weights = (
        f"weights in {first['quantization']}, and " if first["quantization"] else ""
    )
    sizes = format_columns(
        {"Layout": layout["name"], **_sizes(layout["sizes"])} for layout in fitting
    )
    counts = {
        "Contexts running at once": "contexts_running",
        "Contexts cached": "contexts_cached",
    }
    if any(layout["sizes"]["storage_tokens"] for layout in fitting):
        counts["Contexts added by storage"] = "contexts_added_by_storage"
    contexts = format_table(
        [f"Contexts of {report['context_tokens']:,} tokens", "Side", *counts],
        (
            [
                layout["name"],
                SIDES[side],
                *(f"{layout[side][key]:,}" for key in counts.values()),
            ]
            for layout in fitting
            for side in ("stock", "ours")
        ),
    )
    parts = [
        f"The flag would be active for {report['model']} with the installed SGLang.\n"
        f"Estimated, with no GPU, for {report['node'].upper()} nodes with "
        f"{report['host_ram_gb']:,.0f} GB of RAM, {weights}KV in {report['kv_dtype']}.",
        sizes,
        contexts,
        "\n".join([*_remarks(report["layouts"]), *report["notes"]]),
    ]
    if (found := report["recommendation"]) is not None:
        parts.append(_ranking(found))
        fitting = [layout for layout in fitting if layout["name"] == found["layout"]]
    parts += map(_commands, fitting)
    return "\n\n".join(filter(None, parts))


def _sizes(sizes: Json) -> dict[str, str]:
    weights = sizes["weights_gib"]
    cells = {
        "Memory fraction": f"{sizes['mem_fraction_static']:g}",
        "Weights, GiB per GPU": "" if weights is None else short_number(weights),
        "Pool, GiB per GPU": short_number(sizes["pool_gib"]),
        "Ranks": str(sizes["ranks"]),
        "Pool tokens per rank": f"{sizes['pool_tokens']:,}",
        "Host GB per node": f"{sizes['host_gb']:,.0f}",
        "Host tokens per rank: stock / the flag": _pair(sizes, "host_tokens"),
    }
    if sizes["state_slots"]:
        cells["Device state slots"] = f"{sizes['state_slots']:,}"
        cells["Host state slots: stock / the flag"] = _pair(sizes, "host_state_slots")
    return cells


def _pair(sizes: Json, key: str) -> str:
    return f"{sizes[f'stock_{key}']:,} / {sizes[key]:,}"


def _ranking(found: Json) -> str:
    table = format_columns(
        {
            f"For {found['agents']:,} agents, best first": choice["layout"],
            "Side": SIDES[choice["side"]],
            "Contexts kept": f"{choice['contexts_kept']:,}",
            "Enough contexts kept": "yes" if choice["keeps_all"] else "no",
            "Seconds to serve one turn of every agent": short_number(choice["round_s"])
            if choice["keeps_all"]
            else "",
        }
        for choice in found["ranking"]
    )
    return f"{table}\n\n{found['verdict']}"


def _remarks(layouts: list[Json]) -> Iterator[str]:
    for layout in layouts:
        if layout["error"]:
            yield f"{layout['name']}: {layout['error']}"
        elif reason := layout["sizes"]["why_host_not_shared"]:
            yield f"{layout['name']}: the host tier is not shared, as {reason}."
        yield from (f"{layout['name']}: {note}" for note in layout["notes"])


def _commands(layout: Json) -> str:
    lines = f"{layout['stock']['launch_line']}\n{layout['ours']['launch_line']}"
    if layout["simulate_command"] is None:
        return f"# {layout['name']}: stock, and with the flag\n{lines}"
    return (
        f"# {layout['name']}: stock, with the flag, and a simulation of both\n"
        f"{lines}\n{layout['simulate_command']}"
    )
