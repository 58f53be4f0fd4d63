"""The bytes of the pool that SGLang builds, for each family, GPU and backend."""

import argparse
import os

import pytest
import torch
from support.inputs import DEEPSEEK_V3, model_folder
from support.models import (
    DEEPSEEK_V4,
    DEEPSEEK_V32,
    DEEPSEEK_V41,
    FAMILIES,
    GLM_53_FLASH,
    KIMI_LINEAR,
)

from sglang.srt.runtime_context import get_platform, get_server_args
from sglang.srt.server_args import ServerArgs
from sglang_mla_eviction.tools.simulate.hardware import (
    NODES,
    Speculation,
    Work,
    step_seconds,
)
from sglang_mla_eviction.tools.sizing.model_config import NotMLA, load_mla_model
from sglang_mla_eviction.tools.sizing.nodes import NODE_MEMORY
from sglang_mla_eviction.tools.sizing.server_pool import Launch, measure_pool
from sglang_mla_eviction.tools.sizing.sizes import (
    Kernels,
    bytes_per_token,
    kernels_of,
    model_costs,
)

GLM_52 = FAMILIES["GLM-5"][0] | {"index_topk_freq": 4, "index_skip_topk_offset": 3}
# 78 rows, with and without scales and a bf16 rope part, and 21 index keys.
SCALED, RAW = 78 * 656 + 21 * 132, 78 * 576 + 21 * 132
DSA_BACKENDS = "--dsa-prefill-backend {0} --dsa-decode-backend {0}".format


def parse(flags):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser.parse_args(["--model-path", "", *flags.split()])


def costs(config, node, flags="", kv_dtype="fp8"):
    kernels = kernels_of(parse(flags), node, 4 if "--tp-size 4" in flags else 8)
    return model_costs(str(model_folder(config)), kv_dtype, kernels)


@pytest.mark.parametrize("family", FAMILIES)
def test_sglang_builds_each_familys_pool(family):
    config, expected, *_ = FAMILIES[family]
    assert bytes_per_token(str(model_folder(config))) == expected


@pytest.mark.parametrize("node", NODES)
def test_each_node_has_sglangs_default_layout(node):
    expected = 47_700 if "b" in node else 53_940
    assert costs(GLM_52, node).bytes_per_token == expected


@pytest.mark.parametrize(
    "config, node, flags, expected",
    [
        (GLM_52, "b300", DSA_BACKENDS("flashmla_kv"), SCALED),
        (GLM_52, "h200", DSA_BACKENDS("tilelang"), RAW),
        (GLM_52, "b300", "--dsa-prefill-backend flashmla_kv", RAW),
        (GLM_52, "b300", "--enable-fp4-indexer", RAW - 21 * 64),
        (GLM_53_FLASH, "b200", "", 11 * (512 + 33)),
        (DEEPSEEK_V4, "b200", "", 3899),
        (DEEPSEEK_V4, "h200", "--enable-deepseek-v4-fp4-indexer", 3899 - 21 * 64 // 4),
        (DEEPSEEK_V4, "b200", "--dsv4-attn-backend trtllm", 21 * 644 // 4 + 20 * 4),
        (DEEPSEEK_V41, "b200", "--tp-size 4", 1632),
        (DEEPSEEK_V41, "b200", "--tp-size 4 --attn-dp-size 4", 890),
        (DEEPSEEK_V3, "h200", "--enable-deepseek-v4-fp4-indexer", 35_136),
        (DEEPSEEK_V3, "h200", DSA_BACKENDS("triton"), 35_136),
    ],
)
def test_the_launch_line_decides_the_layout(config, node, flags, expected):
    assert costs(config, node, flags).bytes_per_token == expected


def test_auto_is_the_gpus_own_dtype_for_a_dsa_model():
    sizes = [costs(DEEPSEEK_V32, n, "", "auto") for n in ("h200", "b200")]
    assert [each.bytes_per_token for each in sizes] == [78_324, 43_188]


@pytest.mark.parametrize(
    "config, backend, expected",
    [(DEEPSEEK_V3, "flashinfer", 35_136), (GLM_52, "trtllm_mla", RAW)],
)
def test_the_attention_backend_changes_no_row(config, backend, expected):
    launch = Launch(
        model_path=str(model_folder(config)),
        node=NODE_MEMORY["b200"],
        flags={"attention_backend": backend, "kv_cache_dtype": "fp8_e4m3"},
        unchecked={},
        dtype=None,
    )
    assert measure_pool(launch).layout.bytes_per_token == expected


def test_decode_reads_the_index_whole_and_selects_among_the_rest():
    assert costs(GLM_53_FLASH, "b200").index_bytes_per_token == 11 * 33
    assert costs(DEEPSEEK_V41, "h200").index_bytes_per_token == 5 * 68 // 2
    assert costs(DEEPSEEK_V3, "h200").index_bytes_per_token == 0


def test_v41_decodes_through_the_layers_that_its_prefill_skips():
    def decode_over_prefill(config):
        found, hardware = costs(config, "h200"), NODES["h200"].hardware
        one, two = (
            step_seconds(hardware, found, Speculation(), 1, [Work(decodes=[0] * n)])
            for n in (1, 2)
        )
        return (two - one) * hardware.decode_tflops * 1e12 / found.prefill.per_token

    assert 1.9 < decode_over_prefill(DEEPSEEK_V41) < 2.1
    assert decode_over_prefill(DEEPSEEK_V4) == pytest.approx(1)
    assert decode_over_prefill(DEEPSEEK_V3) == pytest.approx(1)


def test_the_ssm_dtype_sizes_the_state():
    whole = costs(KIMI_LINEAR, "h200").state_bytes
    half = costs(KIMI_LINEAR, "h200", "--mamba-ssm-dtype bfloat16").state_bytes
    assert whole - half == 20 * 32 * 128 * 128 * 2


def test_layers_that_share_latents_have_rows_only_beside_a_host_tier():
    sources = ",".join(str(layer - layer % 2) for layer in range(61))
    config = DEEPSEEK_V32 | {"kv_sharing_config": {"source_layers_str": sources}}
    lines = "", "--enable-hierarchical-cache"
    shared, own = (costs(config, "h200", line).bytes_per_token for line in lines)
    assert own - shared == 30 * 656


def test_backends_that_sglang_refuses_are_refused_with_its_reason():
    with pytest.raises(ValueError, match="SM90 GPU: .*both DSA backends"):
        costs(GLM_52, "h200", "--dsa-decode-backend tilelang")


def test_a_model_with_a_pool_for_its_window_layers_keeps_the_stock_cache():
    config = DEEPSEEK_V3 | {
        "architectures": ["Dots3NoteForCausalLM"],
        "model_type": "dots3_note",
        "layer_types": ["full_attention", "sliding_attention"] * 30
        + ["full_attention"],
    }
    with pytest.raises(NotMLA, match="SWAKVPool"):
        costs(config, "h200")


def test_the_defaults_are_sglangs():
    assert kernels_of(parse(""), "h200", 8) == Kernels(node="h200")


def test_sizing_leaves_this_process_as_it_was():
    def state():
        gpu = get_platform().is_sm100, torch.cuda.get_device_capability
        return get_server_args(), dict(os.environ), gpu

    load_mla_model(str(model_folder(KIMI_LINEAR)))
    before = state()
    costs(KIMI_LINEAR, "b300", "--mamba-ssm-dtype float16")
    assert state() == before
