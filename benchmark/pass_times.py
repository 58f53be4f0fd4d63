"""Fits `simulate`'s node figures to AIConfigurator's estimates for DeepSeek-V3.

    .venv/bin/uv run --no-project --python .venv/bin/python \
        --with aiconfigurator-core==0.12.0 python benchmark/pass_times.py
"""

import itertools
from pathlib import Path

import numpy as np

from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.tools.simulate.fitting import Timed, fit
from sglang_mla_eviction.tools.simulate.hardware import Hardware, Work
from sglang_mla_eviction.tools.sizing.sizes import model_costs

MODEL = Path(__file__).parent / "deepseek-v3"
FIELDS = Hardware.__struct_fields__[:6]
# The share of its peak that AIConfigurator assumes for memory. We assume it for PCIe.
PCIE_SHARE = 0.8


def estimates(node):
    """Passes of SGLang with TP=8, fp8 weights and bf16 latents; and PCIe's GB/s."""
    from aiconfigurator_core.sdk import common, config, models, perf_database
    from aiconfigurator_core.sdk.backends.factory import get_backend

    database = perf_database.get_database(f"{node}_sxm", "sglang", "0.5.14")
    layout = config.ModelConfig(
        tp_size=8,
        moe_tp_size=8,
        moe_ep_size=1,
        kvcache_quant_mode=common.KVCacheQuantMode.bfloat16,
        fmha_quant_mode=common.FMHAQuantMode.bfloat16,
    )
    model = models.get_model("deepseek-ai/DeepSeek-V3", layout, "sglang")

    def run(mode, **shape):
        work = config.RuntimeConfig(**shape)
        return get_backend("sglang").run_static(model, database, work, mode)

    passes = []
    for new, start in itertools.product((2048, 4096, 8192), (0, 8192, 32768, 98304)):
        done = run("static_ctx", batch_size=1, isl=start + new, osl=1, prefix=start)
        ms = sum(done.get_context_latency_dict().values())
        passes.append(Timed([Work([(start, start + new)])], ms / 1e3))
    for batch, context in itertools.product((1, 8, 32, 64), (1024, 16384, 65536)):
        done = run("static_gen", batch_size=batch, isl=context, osl=2)
        ms = sum(done.get_generation_latency_dict().values())
        passes.append(Timed([Work((), [context] * batch)], ms / 1e3))
    return passes, database.system_spec["node"]["pcie_bw"] / 1e9


def main():
    costs, rows = model_costs(str(MODEL), "bf16"), []
    for node in ("h100", "h200", "b200"):
        passes, pcie_gb_s = estimates(node)
        host_gb_s = round(PCIE_SHARE * pcie_gb_s)
        hardware, errors = fit(costs, passes, host_gb_s)
        figures = (f"{getattr(hardware, name):g}" for name in FIELDS)
        off = (f"{100 * of(abs(errors)):.0f}" for of in (np.mean, np.max))
        rows.append([node, *figures, *off])
    header = ["Node", *FIELDS, "Misfit %: mean", "largest"]
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
