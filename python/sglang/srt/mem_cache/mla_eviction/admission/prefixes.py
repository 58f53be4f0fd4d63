"""Knows when a waiting request's cached prefix may have changed, without matching its
whole prompt again."""

from __future__ import annotations

from array import array
from collections.abc import Hashable
from typing import NamedTuple

from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams, MatchResult
from sglang.srt.mem_cache.radix_cache import RadixKey

from ..cache.requests import namespace_hash
from ..radix_cache import MLARadixCache

# If a prompt has the same tokens as a waiting request in a sample of this length, about
# halfway into the request's uncached part, the two probably share all earlier tokens
# too. A wrong guess only costs one prefix match.
_SAMPLE_TOKENS = 32


class Prefix(NamedTuple):
    tokens: array
    namespace: int
    match: MatchResult

    @property
    def hit_tokens(self) -> int:
        return self.match.device_prefix_len + self.match.host_hit_length


class WaitingPrefixes:
    """Indexes the waiting requests' prefix matches, so that no query scans the queue.
    Dicts are used in place of sets, since all ranks must iterate in the same order."""

    def __init__(self, cache: MLARadixCache):
        self._cache = cache
        self._prefixes: dict[Req, Prefix] = {}
        self._by_node: dict[int, dict[Req, None]] = {}
        self._by_sample: dict[tuple[int, bytes], dict[Req, None]] = {}

    def __getitem__(self, req: Req) -> Prefix:
        return self._prefixes[req]

    def match(self, req: Req) -> Prefix:
        """Matches the request's prompt, without protecting the prefix from eviction."""
        self.forget(req)
        tokens = req.origin_input_ids
        tokens = tokens + req.output_ids if req.output_ids else tokens
        key = RadixKey.from_req(req, tokens)
        match = self._cache.match_prefix(MatchPrefixParams(key=key))
        prefix = self._prefixes[req] = Prefix(key.token_ids, namespace_hash(key), match)
        for index, entry in self._entries(prefix):
            index.setdefault(entry, {})[req] = None
        # SGLang's load report and its prefill delayer read this field.
        req.num_matched_prefix_tokens = min(prefix.hit_tokens, len(key.token_ids) - 1)
        return prefix

    def forget(self, req: Req) -> None:
        prefix = self._prefixes.pop(req, None)
        for index, entry in self._entries(prefix) if prefix else ():
            del index[entry][req]
            if not index[entry]:
                del index[entry]

    def _entries(self, prefix: Prefix) -> list[tuple[dict, Hashable]]:
        halfway = (prefix.hit_tokens + len(prefix.tokens)) // 2
        return [
            (self._by_node, prefix.match.best_match_node),
            (self._by_sample, _sample(prefix.tokens, _round_down(halfway))),
        ]

    def has_shrunk(self, req: Req) -> bool:
        """Whether the last node of the request's match has been evicted. Eviction
        starts at a prefix's end, so checking that node is enough."""
        return not self._cache.nodes.exists(self._prefixes[req].match.best_match_node)

    def all_shrunk(self) -> list[Req]:
        gone = (node for node in self._by_node if not self._cache.nodes.exists(node))
        return [req for node in gone for req in self._by_node[node]]

    def covered_by(self, prompt: array) -> list[Req]:
        """Returns the waiting requests for which `prompt` probably contains most of the
        uncached tokens."""
        found: list[Req] = []
        start = len(prompt)
        while start:
            start = _round_down(start - 1)
            found += self._by_sample.get(_sample(prompt, start), ())
        return found


def _sample(tokens: array, start: int) -> tuple[int, bytes]:
    return start, tokens[start : start + _SAMPLE_TOKENS].tobytes()


def _round_down(position: int) -> int:
    """Keeps the four leading bits, so that each prompt has few sample positions."""
    return position & -1 << max(position.bit_length() - 4, 0)
