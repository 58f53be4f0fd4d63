"""Tracks which tenants (cache namespaces) use no more than their share of the cache."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Hashable

from .working_set import MAX_REMEMBERED, add

# A cache namespace. All namespaces that have had only one conversation share the tenant
# None, so that a salt per session or request does not create many small tenants.
Tenant = int | None


class Tenants:
    """Counts the tokens of each tenant's waiting and running requests."""

    def __init__(self) -> None:
        # The fingerprint of each namespace's first prompt, or None once the namespace
        # has started a second conversation.
        self._first_prompts: OrderedDict[int, int | None] = OrderedDict()
        self._requests: dict[Hashable, tuple[Tenant, int]] = {}
        self._tokens: Counter[Tenant] = Counter()

    def tenant_of(self, namespace: int, fingerprint: int, is_under_way: bool) -> Tenant:
        first = self._first_prompts.pop(namespace, fingerprint)
        is_new = first is not None and (is_under_way or first == fingerprint)
        self._first_prompts[namespace] = first if is_new else None
        if len(self._first_prompts) > MAX_REMEMBERED:
            self._first_prompts.popitem(last=False)
        return None if is_new else namespace

    def enter(self, key: Hashable, tenant: Tenant, tokens: int) -> None:
        self._requests[key] = tenant, tokens
        add(self._tokens, tenant, tokens)

    def leave(self, key: Hashable) -> None:
        if (entry := self._requests.pop(key, None)) is not None:
            add(self._tokens, entry[0], -entry[1])

    def is_within_share(self, tenant: Tenant, cache_tokens: int) -> bool:
        """Whether there are several tenants, and `tenant` takes at most an equal share
        of the cache."""
        count = len(self._tokens)
        return count > 1 and self._tokens[tenant] * count <= cache_tokens
