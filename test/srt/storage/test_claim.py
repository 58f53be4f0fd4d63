"""The claim, in SGLang's `file` backend."""

from types import SimpleNamespace

import torch

from sglang.srt.mem_cache.hicache_storage import HiCacheFile, HiCacheStorageConfig
from sglang_mla_eviction.storage.claim import is_claimed_by_other, write_claim


def controller_of(folder):
    """Writes at once, where SGLang's controller queues the write."""
    ranks = {f"{kind}_rank": 0 for kind in ("tp", "pp", "attn_cp")}
    sizes = {f"{kind}_size": 1 for kind in ("tp", "pp", "attn_cp")}
    config = HiCacheStorageConfig(
        **ranks,
        **sizes,
        is_mla_model=True,
        enable_storage_metrics=False,
        is_page_first_layout=True,
        model_name="model",
    )
    backend = HiCacheFile(config, str(folder))
    return SimpleNamespace(
        page_size=4,
        storage_backend=backend,
        write_storage=lambda _, __, keys: backend.set(keys[0], torch.zeros(4)),
    )


def test_only_the_first_checkpoint_owns_the_untagged_pages(tmp_path):
    first = controller_of(tmp_path)
    assert not is_claimed_by_other(first, "a") and not is_claimed_by_other(first, "b")
    write_claim(first, "a")
    second = controller_of(tmp_path)
    write_claim(second, None)
    assert is_claimed_by_other(second, "b") and not is_claimed_by_other(second, "a")
