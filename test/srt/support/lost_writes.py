"""A server's hook, with which a shared host pool misses every tenth batch of writes."""

import itertools

from sglang.srt.plugins.hook_registry import HookType, plugin_hook

_TIER = "sglang_mla_eviction.host_sharing.tier.SharedHostTier"
_batches = itertools.count(1)


@plugin_hook(f"{_TIER}.own_writes", HookType.AFTER)
def _lose(transfers, *_):
    return transfers if next(_batches) % 10 else []
