"""Knows when a waiting request's cached prefix may have changed, without matching its
whole prompt again."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams, MatchResult
from sglang.srt.mem_cache.radix_cache import RadixKey

from ..cache.requests import namespace_hash

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req

    from ..radix_cache import MLARadixCache

# Two prompts that agree on this many tokens, half way into what one of them lacks,
# probably share all before. A wrong guess costs one match.
_SAMPLE_TOKENS = 32


class Prefix(NamedTuple):
    tokens: array
    namespace: int
    match: MatchResult

    @property
    def hit_tokens(self) -> int:
        return self.match.device_prefix_len + self.match.host_hit_length


class WaitingPrefixes:
    def __init__(self, cache: MLARadixCache):
        self._cache = cache
        self._prefixes: dict[Req, Prefix] = {}

    def __getitem__(self, req: Req) -> Prefix:
        return self._prefixes[req]

    def match(self, req: Req) -> Prefix:
        """Matches the request's prompt, without protecting the prefix from eviction."""
        tokens = req.origin_input_ids
        key = RadixKey.from_req(
            req, tokens + req.output_ids if req.output_ids else tokens
        )
        match = self._cache.match_prefix(MatchPrefixParams(key=key))
        prefix = self._prefixes[req] = Prefix(key.token_ids, namespace_hash(key), match)
        # SGLang's load report and its prefill delayer go by this.
        req.num_matched_prefix_tokens = min(prefix.hit_tokens, len(key.token_ids) - 1)
        return prefix

    def forget(self, req: Req) -> None:
        self._prefixes.pop(req, None)

    def has_shrunk(self, req: Req) -> bool:
        """Whether the last node of its match is gone. A prefix is evicted from its
        end."""
        return not self._cache.nodes.exists(self._prefixes[req].match.best_match_node)

    def covered_by(self, prompt: array, reqs: Iterable[Req]) -> list[Req]:
        """Returns the requests whose missing tokens `prompt` seems to have most of."""
        found = []
        for req in reqs:
            prefix = self._prefixes[req]
            start = (prefix.hit_tokens + len(prefix.tokens)) // 2
            sample = slice(start, start + _SAMPLE_TOKENS)
            if prefix.tokens[sample] == prompt[sample]:
                found.append(req)
        return found
