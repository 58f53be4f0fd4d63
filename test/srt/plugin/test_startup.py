"""The flags, from argument parsing to the cache that the factory builds."""

import asyncio
import json
import logging
import pickle
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from fastapi import HTTPException
from starlette.requests import Request
from support.harness import FLAG, new_driver, publish_server_args
from support.inputs import DEEPSEEK_V3, model_folder

import sglang.version
from sglang.srt import server_args
from sglang.srt.entrypoints import http_server
from sglang.srt.hardware_backend.npu.memory_pool_npu import NPUMLATokenToKVPool
from sglang.srt.kv_canary.config import CanaryConfig
from sglang.srt.kv_canary.pool_patcher.api import attach_canary_buffers
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.server_args import ServerArgs
from sglang_mla_eviction.config import CONFIG_FLAG, parse_config
from sglang_mla_eviction.plugin import compatibility
from sglang_mla_eviction.plugin.compatibility import ANY_VERSION
from sglang_mla_eviction.plugin.hooks import _read_routers_rank

LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}


@pytest.fixture
def caplog(caplog):
    """SGLang replaces the root logger's handlers as it parses its arguments."""
    loggers = [logging.getLogger(name) for name in ("sglang", "sglang_mla_eviction")]
    for logger in loggers:
        logger.addHandler(caplog.handler)
        # The command line, in other tests, turns these down.
        caplog.set_level(logging.INFO, logger.name)
    logging.getLogger().removeHandler(caplog.handler)
    yield caplog
    for logger in loggers:
        logger.removeHandler(caplog.handler)


def our_log(caplog, level):
    ours = (r for r in caplog.records if r.name.startswith("sglang_mla_eviction"))
    return [record.getMessage() for record in ours if record.levelno == level]


def test_without_the_flag_the_arguments_and_cache_are_sglangs_own():
    new_driver(64)  # leaves our hooks installed
    assert type(publish_server_args(model_folder())) is ServerArgs
    assert type(new_driver(64, flags=()).cache) is UnifiedRadixCache


def test_the_boot_line_describes_the_pool(caplog):
    new_driver(6400, page=64)
    (line,) = our_log(caplog, logging.INFO)
    assert line.startswith(
        "MLA-aware eviction: latent_width=576 bytes_per_token=1152 "
        "compression_vs_mha=71.1x pool_tokens=6400 pool_bytes=7372800 policy=learned"
    )
    assert "impl=MLARadixCache" in caplog.text


def test_yaml_takes_the_config_as_a_mapping(tmp_path):
    path = tmp_path / "server.yaml"
    path.write_text(f"{FLAG[2:]}: true\n{CONFIG_FLAG[2:]}:\n  history_pools: 4\n")
    assert new_driver(64, flags=("--config", path)).cache.config.history_pools == 4


def test_an_engine_may_pass_the_config_as_a_dict():
    assert parse_config({"history_pools": 4}).history_pools == 4


@pytest.mark.parametrize(
    "config, cause",
    [
        ("{history_pools: 4}", "JSON is malformed"),
        ("", "truncated"),
        ("[4]", "Expected `object`"),
        ('{"history": 4}', "unknown field `history`"),
        ('{"history_pools": 0}', ">= 2 - at `$.history_pools`"),
        ('{"history_pools": 1000}', "<= 64 - at `$.history_pools`"),
        ('{"history_pools": true}', "Expected `int`, got `bool`"),
    ],
)
def test_a_bad_config_names_the_cause_and_the_keys(config, cause):
    with pytest.raises(ValueError, match=re.escape(cause) + '.*"history_pools":16'):
        publish_server_args(model_folder(), FLAG, CONFIG_FLAG, config)


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-hisparse --disable-radix-cache",
        "--enable-hisparse",
        "--enable-lmcache",
        "--enable-flexkv",
        "--radix-cache-backend mine",
        "--radix-eviction-policy lfu",
    ],
)
def test_a_conflicting_flag_is_named(flags):
    flags = flags.split()
    with pytest.raises(ValueError, match=f"conflicts with {flags[0]}.*Drop one"):
        publish_server_args(model_folder(), FLAG, *flags)


def test_an_explicit_lru_is_no_conflict():
    flags = (FLAG, "--radix-eviction-policy", "lru")
    assert new_driver(64, flags=flags).cache.policy_active


def test_another_sglang_is_refused_only_with_the_flag(monkeypatch):
    monkeypatch.setattr(sglang.version, "__version__", "1.1.0")
    assert type(publish_server_args(model_folder())) is ServerArgs
    with pytest.raises(ValueError, match="1.1.0 is installed. Install sglang==1.0.1"):
        publish_server_args(model_folder(), FLAG)


def test_a_development_build_runs_on_request_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(sglang.version, "__version__", "1.0.2.dev7+g1234567")
    with pytest.raises(ValueError, match=f"set {ANY_VERSION}=1"):
        new_driver(64)
    monkeypatch.setenv(ANY_VERSION, "1")
    assert new_driver(64).cache.policy_active
    (warning,) = our_log(caplog, logging.WARNING)
    assert "untested on SGLang 1.0.2.dev7" in warning


@pytest.mark.parametrize("version", ["0.0.0.dev0", "1.0.1", "1.0.1.post1"])
@pytest.mark.parametrize(
    "owner, name",
    [(UnifiedRadixCache, "_demote"), (server_args, "reject_removed_kwargs")],
)
def test_a_moved_seam_is_refused_in_any_version(monkeypatch, owner, name, version):
    new_driver(64)  # hooks the real names first
    compatibility._check_once.cache_clear()
    monkeypatch.setattr(sglang.version, "__version__", version)
    monkeypatch.setenv(ANY_VERSION, "1")
    monkeypatch.setattr(owner, name, lambda renamed: None)
    with pytest.raises(ValueError, match=rf"has moved or changed \S+\.{name}\. "):
        publish_server_args(model_folder(), FLAG)


@pytest.mark.parametrize(
    "flags",
    [
        "--dcp-size 2 --tp-size 2",
        "--enable-hierarchical-cache",
        "--enable-unified-cache-external-linker",
    ],
)
def test_the_canary_refuses_what_it_cannot_follow(flags):
    flags = flags.split()
    publish_server_args(model_folder(), FLAG, "--kv-canary", "log", *flags)
    with pytest.raises(ValueError, match=f"--kv-canary .* conflicts with {flags[0]}"):
        attach_canary_buffers(
            pool=latent_pool_of(MLATokenToKVPool),
            config=CanaryConfig.from_env(),
            device=torch.device("cpu"),
            kv_token_id_vs_position_offset=0,
        )


def latent_pool_of(kind, **options):
    return kind(64, 4, torch.bfloat16, 512, 64, 1, "cpu", False, **options)


class PagedPool(MLATokenToKVPool):
    """What a platform's plugin may supply."""

    def _create_buffers(self):
        super()._create_buffers()
        self.kv_buffer = [rows.view(-1, self.page_size, 576) for rows in self.kv_buffer]


@pytest.mark.parametrize(
    "kind, options",
    [
        (NPUMLATokenToKVPool, {}),
        (NPUMLATokenToKVPool, {"use_combined_kv_buffer": True}),
        (PagedPool, {}),
    ],
)
def test_a_pool_of_another_layout_keeps_the_stock_cache(caplog, kind, options):
    publish_server_args(model_folder())
    cache = new_driver(64, page=4, pool=latent_pool_of(kind, **options)).cache
    assert type(cache) is UnifiedRadixCache
    (warning,) = our_log(caplog, logging.WARNING)
    assert kind.__name__ in warning and "can be sized" in warning


@pytest.mark.parametrize(
    "config, flags, mha_pool, reason",
    [
        (LLAMA, (FLAG,), True, "does not serve LlamaForCausalLM with MLA"),
        (DEEPSEEK_V3, (FLAG,), True, "MHATokenToKVPool is not a pool of MLA latents"),
        (DEEPSEEK_V3, (FLAG, "--disable-radix-cache"), False, "cache is disabled"),
        (DEEPSEEK_V3, (CONFIG_FLAG, "{}"), False, f"no effect without {FLAG}"),
    ],
)
def test_the_stock_cache_stays_with_one_warning(
    caplog, config, flags, mha_pool, reason
):
    pool = None
    if mha_pool:
        publish_server_args(model_folder(config))
        pool = MHATokenToKVPool(64, 1, torch.bfloat16, 1, 64, 1, "cpu", False)
    cache = new_driver(64, flags=flags, config=config, pool=pool).cache
    assert type(cache) is UnifiedRadixCache
    (warning,) = our_log(caplog, logging.WARNING)
    assert reason in warning


@pytest.mark.matrix
def test_a_scheduler_that_loaded_no_plugins_still_runs_the_policy():
    bare_scheduler = """
import pickle, sys
args = pickle.load(sys.stdin.buffer)
from sglang.srt import plugins
from sglang.srt.runtime_context import SpawnRanks, publish
publish(args, role="scheduler", ranks=SpawnRanks(world_rank=0))
from sglang_mla_eviction.tools.replay.driver import build_cache
print(build_cache(args, 64, 64).policy_active, plugins._plugins_loaded)
"""
    args = pickle.dumps(publish_server_args(model_folder(), FLAG))
    printed = subprocess.check_output(
        [sys.executable, "-c", bare_scheduler], input=args
    )
    assert printed.split()[-2:] == [b"True", b"False"]


def test_the_detokenizer_does_not_import_the_scheduler_for_us():
    detokenizer = """
import pickle, sys
args = pickle.load(sys.stdin.buffer)
from sglang.srt.managers.detokenizer_manager import run_detokenizer_process
def manager(*_):
    print("sglang.srt.managers.scheduler" in sys.modules)
    sys.exit()
run_detokenizer_process(args, None, manager)
"""
    args = pickle.dumps(publish_server_args(model_folder(), FLAG))
    printed = subprocess.check_output([sys.executable, "-c", detokenizer], input=args)
    assert printed.split()[-1] == b"False"


@pytest.fixture
def read_body(monkeypatch):
    """Parses a request's body as a server with two ranks does."""
    state = SimpleNamespace(tokenizer_manager=SimpleNamespace(elastic_worker_count=2))
    monkeypatch.setattr(http_server, "_global_state", state)

    def read_body(sent):
        async def receive():
            return {"type": "http.request", "body": json.dumps(sent).encode()}

        request = Request({"type": "http"}, receive)
        return asyncio.run(_read_routers_rank(Request.json, request))

    return read_body


@pytest.mark.parametrize(
    "sent, read",
    [
        ({"data_parallel_rank": 1}, {"routed_dp_rank": 1}),
        ({"data_parallel_rank": 1, "routed_dp_rank": 0}, {"routed_dp_rank": 0}),
        ({"data_parallel_rank": None}, {}),
        (["data_parallel_rank"], ["data_parallel_rank"]),
    ],
)
def test_the_routers_name_for_a_rank_is_read(sent, read, read_body):
    assert read_body(sent) == read


@pytest.mark.parametrize("rank", [2, -1, 0.5, "first", [0]])
def test_a_bad_rank_is_refused_under_the_routers_name(rank, read_body):
    with pytest.raises(HTTPException, match="400: data_parallel_rank="):
        read_body({"data_parallel_rank": rank})
