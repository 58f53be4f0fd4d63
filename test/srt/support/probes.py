"""Loaded into a test server's schedulers, to watch victims and to inject faults.

A request whose id is "inject-NAME-..." has the fault NAME applied as it is released.
"""

import hashlib
import logging
import os
import time
import weakref
from importlib import import_module
from importlib.util import find_spec
from traceback import extract_stack

from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.managers.schedule_policies import lpm_opportunity
from sglang.srt.managers.schedule_policies.bounded_lpm import BoundedLpmAdmission
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.models.deepseek_common import attention_backend_handler
from sglang.srt.runtime_context import get_memory, get_parallel

# A patched SGLang has the module in its own package.
IS_PLUGIN = bool(find_spec("sglang_mla_eviction"))
PACKAGE = "sglang_mla_eviction" if IS_PLUGIN else "sglang.srt.mem_cache.mla_eviction"

logger = logging.getLogger(__name__)
victims = hashlib.sha256()
counts = {"victims": 0, "trims": 0, "lpm_batches": 0}
counts |= {"host_victims": 0, "expired_hints": 0, "admitted": 0}
counts |= {"released_by_bound": 0, "ticks": 0, "missed_ticks": 0}
# Bounded LPM looks for shared prefixes of 4,096 tokens, which a CPU is too slow for.
lpm_opportunity.PREFIX_TOKENS = 256

# As on a server of two nodes, of which only the first has the variable.
if (timeout_s := os.environ.get("FIRST_RANKS_TIMEOUT")) and not get_parallel().tp_rank:
    os.environ["SGLANG_REQ_WAITING_TIMEOUT"] = timeout_s

# SGLang builds unified memory only for its own platforms and a few backends.
if get_memory().enable_unified_memory:
    kv_cache_configurator.reject_out_of_tree_path = lambda *_, **__: None
    ATTENTION_BACKENDS["triton"] = ATTENTION_BACKENDS["torch_native"]
    handlers = attention_backend_handler.AttentionBackendRegistry
    handlers.register("triton", handlers.get_handler("torch_native"))
    # That backend cannot write to it, so outputs mean nothing on such a server.
    RadixAttention.forward = lambda layer, q, *_, **__: q.new_zeros(
        len(q), layer.tp_q_head_num * layer.v_head_dim
    )


def broken(*args):
    raise KeyError("injected")


def leak(cache):
    logger.info("probe page %d", cache.token_to_kv_pool_allocator.alloc(16)[0] // 16)


def free_twice(cache):
    allocator = cache.token_to_kv_pool_allocator
    slots = allocator.alloc(16)
    allocator.free_segment(slots, start_pos=0)
    allocator.free_segment(slots, start_pos=0)
    logger.info("probe page %d", slots[0] // 16)


def free_cached(cache):
    slots = cache.all_values_flatten()[:16]
    cache.token_to_kv_pool_allocator.free(slots)
    logger.info("probe page %d", slots[0] // 16)


def flip_byte(cache):
    import torch

    latents = cache.token_to_kv_pool_allocator.get_kvcache().kv_buffer[0]
    latents[cache.all_values_flatten()[0]].view(torch.uint8)[0, 3] ^= 0x40


def corrupt_evictions(cache):
    """From now on, each eviction damages the latents that stay."""
    evict = cache._evict_device_leaf

    def damaging(*args):
        for latents in cache.token_to_kv_pool_allocator.get_kvcache().kv_buffer:
            latents[cache.all_values_flatten()[:64]] = 1.0
        return evict(*args)

    cache._evict_device_leaf = damaging


def break_policy(cache):
    cache.supervisor.policy.device.next_victim = broken


def break_census(cache):
    from sglang_mla_eviction.census.counter import PageCounter

    PageCounter.start = broken


def break_metrics(cache):
    from sglang_mla_eviction.census.gauges import StateGauges

    StateGauges.set = broken


def report(cache):
    parallel = get_parallel()
    group = parallel.dp_rank or parallel.attn_dp_rank
    victims.update(repr(getattr(cache, "capacity", None)).encode())
    logger.info("probe group=%d digest=%s %s", group, victims.hexdigest(), counts)


def wrap(cls, name):
    def decorate(probe):
        original = getattr(cls, name)
        setattr(cls, name, lambda *args, **more: probe(original, *args, **more))

    return decorate


@wrap(UnifiedRadixCache, "_evict_device_leaf")
def _evict(original, cache, node, tracker):
    info = cache.tree_core.collect_path_info([node])[0][-1]
    # Not its slots, whose ids differ between the stages of unified memory.
    victims.update(repr((info.path_start, info.path_end, node)).encode())
    counts["victims"] += 1
    return original(cache, node, tracker)


@wrap(import_module(f"{PACKAGE}.cache.host").HostLeaves, "_evict_leaf")
def _evict_host(original, host, node, missing_tokens):
    freed = original(host, node, missing_tokens)
    victims.update(repr((node, freed)).encode())
    counts["host_victims"] += bool(freed)
    return freed


def _advance(original, scorer, now_s):
    expired = original(scorer, now_s)
    victims.update(repr((now_s, [record.number for record in expired])).encode())
    counts["expired_hints"] += len(expired)
    return expired


if find_spec(f"{PACKAGE}.hints"):
    wrap(import_module(f"{PACKAGE}.hints.hinted_scorer").HintedScorer, "advance")(
        _advance
    )


def _admitted(original, controller, req):
    held = controller.held
    victims.update(
        repr((req.rid, controller._now_s, req in held, held.head_due_s)).encode()
    )
    counts["admitted"] += 1
    counts["released_by_bound"] += req in made_to_wait and controller.is_head_due
    return original(controller, req)


def _verdict(original, controller, waiting, *ahead):
    """Nothing but its bound releases a request whose id begins with "until-due"."""
    verdict = original(controller, waiting, *ahead)
    if waiting.key.rid.startswith("until-due") and not controller.is_head_due:
        made_to_wait.add(waiting.key)
        return type(verdict).HOLD
    return verdict


def _is_ready(original, controller, waiting):
    return not waiting.key.rid.startswith("until-due") and original(controller, waiting)


def _due_ticks(original, clock):
    is_due = clock._own_s() - clock.now_s() > clocks.TICK_S
    ticks = original(clock)
    counts["ticks"] += len(ticks)
    counts["missed_ticks"] += is_due and not ticks
    return ticks


if find_spec(f"{PACKAGE}.admission"):
    made_to_wait, clocks = weakref.WeakSet(), import_module(f"{PACKAGE}.clock")
    AdmissionController = import_module(
        f"{PACKAGE}.admission.controller"
    ).AdmissionController
    wrap(AdmissionController, "admitted")(_admitted)
    wrap(AdmissionController, "_verdict")(_verdict)
    wrap(AdmissionController, "_is_ready")(_is_ready)
    wrap(clocks.Clock, "due_ticks")(_due_ticks)


@wrap(import_module(f"{PACKAGE}.ranks").RankGroup, "smallest")
def _smallest(original, ranks, *sizes):
    counts.setdefault("own_sizes", sizes)
    return original(ranks, *sizes)


@wrap(UnifiedRadixCache, "touch_prefix")
def _touch(original, cache, key):
    # By name, because the plugin and the patch have the caller in different packages.
    counts["trims"] += any(frame.name == "trim" for frame in extract_stack(limit=5))
    return original(cache, key)


@wrap(UnifiedRadixCache, "claim_kv_row")
def _release(original, cache, req):
    if req.rid.startswith("inject-"):
        globals()[req.rid.split("-")[1]](cache)
    return original(cache, req)


@wrap(Scheduler, "_get_new_batch_prefill_raw")
def _plan_prefill(original, scheduler, prefill_delayer_single_pass, running_batch):
    """Admits nothing while the server's folder has a file named "stall"."""
    if scheduler.waiting_queue and os.path.exists("stall"):
        time.sleep(0.02)
        return None, running_batch
    return original(scheduler, prefill_delayer_single_pass, running_batch)


def _note_patience(original, scheduler, req, *more, **options):
    if (seconds := import_module(TIMEOUTS).patience_s(req)) is not None:
        logger.info("probe patience %s", seconds)
    return original(scheduler, req, *more, **options)


TIMEOUTS = f"{PACKAGE}.extension" if IS_PLUGIN else "sglang.srt.managers"
if find_spec(TIMEOUTS := f"{TIMEOUTS}.client_timeout"):
    wrap(Scheduler, "_add_request_to_queue")(_note_patience)


@wrap(BoundedLpmAdmission, "refresh")
def _refresh(original, controller, queue):
    changed = original(controller, queue)
    counts["lpm_batches"] += changed and controller.active
    return changed
