"""Each kind of host pool, pinned in many registrations under CUDA's rules."""

import pytest
import torch
from support.inputs import model_folder
from support.models import KIMI_LINEAR
from support.simulations import MODEL
from support.two_ranks import (
    LATENT,
    add_draft,
    draft_pool,
    keep_cudas_rules,
    on_two_ranks,
    sparse_draft,
    start_sharing,
    start_sparse,
    start_v4,
)

from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang_mla_eviction.plugin import registration_hook

pytestmark = pytest.mark.slow

DEFAULT = "page_first --hicache-io-backend kernel"
OTHERS = "page_first_direct", "layer_first", "layer_first --hicache-io-backend kernel"
UNIFIED = "page_unified --hicache-io-backend kernel"
WINDOW_PAGES = 16


def latents(peers, layout):
    return start_sharing(peers, MODEL, layout=layout, **LATENT)[1]


def sparse_with_its_draft(peers, layout):
    _, cache = start_sparse(peers, layout)
    add_draft(cache, sparse_draft(cache.page_size))
    return cache


def draft_with_heads(peers, layout):
    cache = latents(peers, layout)
    pool = draft_pool(MHATokenToKVPool, cache.page_size, head_num=1, head_dim=64)
    add_draft(cache, pool)
    return cache


def v4(peers, layout):
    return start_v4(peers, layout)[1]


def hybrid(peers, layout):
    model, flag = str(model_folder(KIMI_LINEAR)), "--max-mamba-cache-size=40"
    return start_sharing(peers, model, flag, layout=layout, **LATENT)[1]


def round_trip(entry, io_backend):
    """Loads every run of neighbouring pages, erases it, and writes it back."""
    pool, page = entry.host_pool, entry.host_pool.page_size
    device_slots = torch.arange(page, (WINDOW_PAGES + 1) * page)
    blank = torch.zeros_like(pool.get_data_page(0))
    # The runs overlap, so that one of them has any two neighbours.
    for first in range(0, pool.size - page, (WINDOW_PAGES - 1) * page):
        slots = torch.arange(first, min(first + WINDOW_PAGES * page, pool.size))
        starts = slots[::page].tolist()
        transfer = entry.device_pool, slots, device_slots[: len(slots)]
        for value, start in enumerate(starts, 1):
            pool.set_from_flat_data_page(start, blank + value)
        for layer in range(getattr(pool, "num_mamba_layers", None) or pool.layer_num):
            pool.load_to_device_per_layer_physical(*transfer, layer, io_backend)
        for start in starts:
            pool.set_from_flat_data_page(start, blank)
        pool.backup_from_device_all_layer_physical(*transfer, io_backend)
        for value, start in enumerate(starts, 1):
            assert torch.equal(pool.get_data_page(start), blank + value), entry.name


def copy_every_page(build, layout, is_split=True):
    """Returns the number of registrations, and the pools whose copies were refused."""

    def work(peers):
        runtime = keep_cudas_rules(chunk_mib=1)
        if not is_split:
            registration_hook.split_at_registrations = lambda _, *indices: [indices]
        cache, refused = build(peers, layout), set()
        entries = [
            e for e in cache.host_pool_group.entries if e.host_pool.size_per_token
        ]
        for entry in entries if peers.is_writer else ():
            try:
                round_trip(entry, cache.cache_controller.io_backend)
            except RuntimeError as error:
                assert "leaves its registration" in str(error)
                refused.add(str(entry.name))
        return len(runtime.registrations), refused

    return on_two_ranks(work)[0]


def in_matrix(*values):
    return pytest.param(*values, marks=pytest.mark.matrix)


@pytest.mark.parametrize(
    "build, layout",
    [
        (sparse_with_its_draft, DEFAULT),
        (v4, DEFAULT),
        (latents, "layer_first"),
        *(in_matrix(b, DEFAULT) for b in (draft_with_heads, hybrid)),
        *(in_matrix(b, each) for b in (sparse_with_its_draft, v4) for each in OTHERS),
        *(in_matrix(b, "page_first_direct") for b in (draft_with_heads, hybrid)),
        *(in_matrix(b, UNIFIED) for b in (latents, v4)),
    ],
)
def test_no_copy_spans_two_registrations(build, layout):
    registrations, refused = copy_every_page(build, layout)
    assert not refused
    # Each of V4's layer-first layers is a buffer of its own, and pinned in one call.
    assert registrations > (5 if build is v4 else 50)


@pytest.mark.parametrize(
    "build, layout, pools",
    [
        (sparse_with_its_draft, DEFAULT, {"kv", "indexer", "draft", "draft_indexer"}),
        in_matrix(draft_with_heads, DEFAULT, {"kv", "draft"}),
        in_matrix(v4, DEFAULT, {"swa", "deepseek_v4_c4", "deepseek_v4_c4_state"}),
        in_matrix(latents, "layer_first", {"kv"}),
        in_matrix(latents, UNIFIED, {"kv"}),
    ],
)
def test_the_platform_refuses_copies_that_are_not_split(build, layout, pools):
    assert pools <= copy_every_page(build, layout, is_split=False)[1]
