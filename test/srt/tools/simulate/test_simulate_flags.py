"""What a simulation makes of SGLang's flags, and of its config file."""

import pytest
from support.inputs import DEEPSEEK_V3, model_folder
from support.simulations import MODEL

from sglang.srt.arg_groups.speculative_hook import _auto_choose_speculative_params
from sglang.srt.server_args import REMOVED_FLAGS, ServerArgs
from sglang_mla_eviction.tools.simulate.flags import launch_line, parse_flags
from sglang_mla_eviction.tools.simulate.hardware import Speculation
from sglang_mla_eviction.tools.simulate.speculation import speculation_of


def refusal(*words):
    with pytest.raises(ValueError) as caught:
        launch_line([str(word) for word in words])
    return str(caught.value)


def test_every_flag_that_may_change_the_result_is_refused_at_once():
    flags = [
        "--disable-radix-cache",
        "--enable-lora",
        "--enable-hisparse",
        "--enable-unified-memory",
        "--radix-cache-backend=x",
        "--hicache-storage-key-scheme=unified",
        "--disaggregation-decode-enable-radix-cache",
        "--enable-session-radix-cache",
        "--enable-deterministic-inference",
        "--enable-int8-mamba-checkpoint",
        "--strip-thinking-cache",
        "--attn-cp-size=2",
    ]
    unparsed = "--enable-dp-attention", "--no-such-flag", "--schedule-policy=best"
    message = refusal(*unparsed, *flags, "--tp-size", 0)
    assert all(f"Cannot simulate {flag.split('=')[0]}:" in message for flag in flags)
    assert all(flag.split("=")[0] in message for flag in (*unparsed, "--tp-size"))


def test_flags_for_the_api_and_kernels_are_ignored_by_name():
    flags = [
        "--incremental-streaming-output",
        "--enable-multimodal",
        "--enable-linear-replayssm-spec",
        "--enable-eplb",
        "--enable-prefill-delayer",
        "--enable-fp32-lm-head",
        "--bf16-gemm-backend=cutedsl",
        "--dsa-topk-backend=torch",
        "--mm-enable-dp-encoder",
    ]
    line = launch_line(flags)
    assert sorted(line.ignored) == sorted(flag.split("=")[0] for flag in flags)
    assert line.flags == []


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.yaml", b"tp-size: [8", "line 1"),
        ("a.yaml", b"- tp-size", "dictionary"),
        ("a.yaml", b"8: tp-size", "name of a flag"),
        ("a.yaml", b"host: \xff", "decode"),
        ("a.json", b"{}", "must be YAML"),
    ],
)
def test_a_config_file_that_cannot_be_read_is_named(tmp_path, name, content, cause):
    (file := tmp_path / name).write_bytes(content)
    message = refusal("--config", file)
    assert f"Cannot read --config {file}" in message and cause in message


def test_a_config_files_flags_are_judged_like_the_others(tmp_path):
    (file := tmp_path / "a.yml").write_text("pp-size: 2\ntp-size: many\nconfig: b.yml")
    message = refusal("--config", file)
    assert all(word in message for word in ("--pp-size", "'many'", "one file"))


def test_all_of_a_config_files_removed_flags_are_named(tmp_path):
    keys = [flag.removeprefix("--") for flag in REMOVED_FLAGS]
    (file := tmp_path / "a.yml").write_text("".join(f"{key}: true\n" for key in keys))
    message = refusal("--config", file, "--pp-size", 2)
    assert all(f"--{key}" in message for key in (*keys, "pp-size"))


def speculation(line, length=1.0, model=MODEL):
    """`line` is the algorithm, and flags without their common beginning."""
    words = f"--algorithm {line}".replace("--", "--speculative-").split()
    return speculation_of(parse_flags(words), model, length)


@pytest.mark.parametrize(
    "line, steps, verified, most",
    [
        ("nextn --num-steps 2 --eagle-topk 1 --num-draft-tokens 9", 2, 3, 3),
        ("EAGLE3 --num-steps 5 --eagle-topk 4 --num-draft-tokens 8", 5, 8, 6),
        ("DSPARK --dspark-block-size 5", 1, 6, 6),
        ("DSPARK --num-draft-tokens 8 --num-steps 1", 1, 8, 8),
        ("DFLASH --dflash-block-size 16", 1, 16, 16),
        ("DFLY --dfly-block-size 6", 1, 6, 6),
        ("NGRAM", 0, 12, 12),
    ],
)
def test_each_algorithm_has_its_own_draft(line, steps, verified, most):
    assert speculation(line, most) == Speculation(most, steps, verified)
    with pytest.raises(ValueError, match=f"from 1 to {most} "):
        speculation(line, most + 0.1)


def test_eagles_default_draft_is_sglangs():
    (architecture,), args = DEEPSEEK_V3["architectures"], ServerArgs(model_path="dummy")
    steps, _, verified = _auto_choose_speculative_params(args, architecture)
    assert speculation("EAGLE") == Speculation(1, steps, verified)


def test_a_block_size_is_read_from_the_drafts_config():
    bundled = str(model_folder(DEEPSEEK_V3 | {"dspark_block_size": 5}))
    assert speculation("DSPARK", 4.5, bundled) == Speculation(4.5, 1, 6)
    draft = f"--draft-model-path {model_folder({'block_size': 7})}"
    assert speculation(f"DSPARK {draft}", model=bundled).verified_tokens == 8
    assert speculation(f"DFLASH {draft}").verified_tokens == 7


@pytest.mark.parametrize(
    "line, cause",
    [
        ("DSPARK", "Pass --speculative-dspark-block-size"),
        ("DFLASH --draft-model-path hub/name", "Pass --speculative-dflash-block-size"),
        ("DFLY", "Pass --speculative-dfly-block-size"),
        ("DSPARK --dspark-block-size 5 --num-draft-tokens 5", "must be 6"),
        ("DSPARK --num-steps 3", "one step"),
        ("DSPARK --dspark-block-size 0", "at least 1"),
        ("EAGLE --num-steps 3 --eagle-topk 4", "Pass --speculative-num-draft-tokens"),
        ("EAGLE --adaptive", "Pass --speculative-num-steps"),
        ("FROZEN_KV_MTP", "Pass --speculative-num-steps"),
        ("GUESS", "Unknown speculative algorithm"),
    ],
)
def test_a_draft_of_unknown_size_is_never_assumed(line, cause):
    with pytest.raises(ValueError, match=cause):
        speculation(line)
