"""Two real Schedulers with no model, which share host pools and meet through queues."""

import multiprocessing
import random

import torch

from sglang.srt import platforms
from sglang.srt.environ import envs
from sglang.srt.mem_cache import kv_cache_builder, memory_pool
from sglang.srt.mem_cache.pool_host import base, common
from sglang.srt.speculative.base_spec_worker import HiCacheDraftMode, HiCacheDraftPlan
from sglang_cpu_platform.cuda_runtime import runtime
from sglang_cpu_platform.platform import TorchCpuPlatform, shim_hicache
from sglang_mla_eviction.config import CONFIG_FLAG, parse_config
from sglang_mla_eviction.host_sharing import planning
from sglang_mla_eviction.host_sharing.peers import Peers
from sglang_mla_eviction.host_sharing.tier import SharedHostTier
from sglang_mla_eviction.plugin.registration_hook import hook_registrations
from sglang_mla_eviction.tools.simulate import scheduler as building
from sglang_mla_eviction.tools.simulate.clients import Load
from sglang_mla_eviction.tools.simulate.run import start
from sglang_mla_eviction.tools.sizing.model_config import load_mla_model
from sglang_mla_eviction.tools.workers import run_in_workers
from support.harness import FLAG
from support.inputs import model_folder
from support.models import DEEPSEEK_V4, DSA
from support.simulations import MODEL, request, scenario

GROWTH, OPTIONS = 2, parse_config(None).sharing_options
# The simulation itself is to size the tier as stock does.
FLAGS = FLAG, CONFIG_FLAG, '{"host_sharing": "off"}'
HOST = "--enable-hierarchical-cache", "--hicache-ratio=1.1"
POOL_TOKENS = 32768
# Real rows, where the simulator's are a few bytes wide.
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
# Before any test runs the simulator, which replaces it for good.
HOST_REGISTER = common._cuda_host_register


class QueuePeers(Peers):
    def __init__(self, index, queues):
        self.ranks, self.index, self._queues = [0, 1], index, queues

    def gather(self, value):
        self._queues[1 - self.index].put(value)
        other = self._queues[self.index].get(timeout=120)
        return [other, value] if self.index else [value, other]

    def all_have(self, digest):
        return len(set(self.gather(digest))) == 1


def on_two_ranks(work):
    def run_rank(index, _):
        result = work(QueuePeers(index, queues))
        # A thread writes the queue, and the worker is killed once it has returned.
        queues[1 - index].close()
        queues[1 - index].join_thread()
        return result

    # What this imports, the forks inherit.
    load_mla_model(MODEL)
    queues = [multiprocessing.get_context("fork").Queue() for _ in range(2)]
    return run_in_workers(run_rank, [0, 1], jobs=2)


def keep_cudas_rules(chunk_mib=256):
    """This rank's next server pins and copies on the CPU platform, where the simulator
    would skip both. Returns that platform's CUDA runtime."""

    def install():
        shim_hicache()
        base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0
        type(platforms.current_platform).capabilities = TorchCpuPlatform.capabilities

    building.pretend_host_tier = install
    common._cuda_host_register = HOST_REGISTER
    hook_registrations.cache_clear()
    envs.SGLANG_HICACHE_HOST_REGISTER_CHUNK_GB.set(chunk_mib)
    return runtime


def start_sharing(peers, model, *flags, layout=None, draft_bytes=0, world=None, **tiny):
    """A server of the model's kind of pools, with `tiny` in its small config."""
    tier = SharedHostTier(
        world or peers,
        peers,
        GROWTH,
        set(),
        OPTIONS.off_setting,
        draft_bytes=draft_bytes,
    )
    planning.plan_host_sharing = lambda *_: planning.SharingPlan(OPTIONS, tier)
    like, parse = building.tiny_config_like, building.prepare_server_args
    building.tiny_config_like = lambda model: like(model) | tiny
    last = ["--hicache-mem-layout", *layout.split()] if layout else []
    building.prepare_server_args = lambda words: parse([*words, *last])
    draw = random.Random(0)
    requests = [
        request(0, 1000 * s, 14 + turn, 20, s, 2 * draw.random())
        for s in range(14)
        for turn in range(3)
    ]
    more = {"model": model, "pool_tokens": POOL_TOKENS, "load": Load(clients=9)}
    server = start(scenario(requests, *FLAGS, *HOST, *flags, **more))
    return server, server.scheduler.tree_cache


def pools_with_bytes(cache):
    pools = {str(e.name): e.host_pool for e in cache.host_pool_group.entries}
    return {name: pool for name, pool in pools.items() if pool.size_per_token}


def host_sizes(cache):
    return {str(e.name): e.host_pool.size for e in cache.host_pool_group.entries}


def draft_pool(kind, page_size, **shape):
    shape |= {"size": POOL_TOKENS, "page_size": page_size, "layer_num": 1}
    return kind(dtype=torch.bfloat16, device="cpu", enable_memory_saver=False, **shape)


def sparse_draft(page_size):
    shape = LATENT | {"kv_cache_dim": 576}
    kind = memory_pool.DSATokenToKVPool
    return draft_pool(kind, page_size, index_head_dim=128, **shape)


def add_draft(cache, pool):
    plan = HiCacheDraftPlan(mode=HiCacheDraftMode.SIDECAR, device_pools=(pool,))
    kv_cache_builder.maybe_register_hicache_draft(tree_cache=cache, draft_plan=plan)


def start_v4(peers, layout=None):
    flags = "--swa-full-tokens-ratio=0.5", "--hicache-write-policy=write_back"
    tiny = {"compress_ratios": [4, 128], "num_hidden_layers": 2}
    model = str(model_folder(DEEPSEEK_V4))
    return start_sharing(peers, model, *flags, layout=layout, **tiny)


def start_sparse(peers, layout):
    # SGLang asks for it, to choose kernels that are never run here.
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    tiny = DSA | LATENT
    backend = "--attention-backend=torch_native"
    return start_sharing(peers, MODEL, backend, layout=layout, **tiny)
