"""The text of `plan`."""

from . import Json
from .tables import format_table


def describe(report: Json) -> str:
    if not report["active"]:
        return f"The flag would not be active: {report['reason'].rstrip('.')}."
    costs = report["flops_per_token_by_depth"]
    by_depth = format_table(
        ["Depth", "GFLOPs to recompute a token", "Against depth 0"],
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
