"""Times prefills and decodes on a running server, from outside."""

from __future__ import annotations

import random
import time
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from .simulate.fitting import Timed
from .simulate.hardware import Work
from .validate import HttpServer

_LONGEST_PROMPT_TOKENS, _LARGEST_BATCH = 65_536, 16
_SHORT_TOKENS, _ANSWER_TOKENS = 64, 24
# Every vocabulary has these ids, and few of them are special.
_IDS = range(100, 1000)
# The quickest of these counts, since noise only ever adds time.
_REPEATS = 2


class Limits(NamedTuple):
    prompt_tokens: int
    chunk_tokens: int
    batch: int
    attn_dp_size: int
    has_ranks: bool


def read_limits(server: HttpServer) -> Limits:
    info = server.get_server_info()
    state = info["internal_states"][0]
    for key, reason in (
        ("speculative_algorithm", "a pass would yield an unknown number of tokens"),
        ("disable_radix_cache", "decode is timed on cached prompts"),
    ):
        if state.get(key):
            raise ValueError(
                f"Calibrate a server without --{key.replace('_', '-')}: {reason}."
            )
    if state["pp_size"] > 1 or state["disaggregation_mode"] != "null":
        raise ValueError("`simulate` has no pipelines or disaggregation to calibrate.")
    pool_tokens = state["memory_usage"]["token_capacity"]
    longest = min(pool_tokens // 2, info["max_req_input_len"] - 4 * _SHORT_TOKENS)
    if longest < 8 * _SHORT_TOKENS:
        raise ValueError(
            f"The server takes prompts of {longest} tokens, which is too few."
        )
    chunk_tokens = state["chunked_prefill_size"]
    return Limits(
        min(longest, _LONGEST_PROMPT_TOKENS),
        chunk_tokens if chunk_tokens and chunk_tokens > 0 else longest,
        min(
            state["effective_max_running_requests_per_dp"],
            pool_tokens // (8 * _SHORT_TOKENS),
            _LARGEST_BATCH,
        ),
        state["attn_dp_size"],
        len(info["internal_states"]) > 1,
    )


class Probe:
    """Sends requests whose passes are known, and times them."""

    def __init__(self, server: HttpServer, limits: Limits):
        self._server, self._limits, self._random = server, limits, random.Random(0)

    def samples(self) -> Iterator[Timed]:
        longest, batch = self._limits.prompt_tokens, self._limits.batch
        self._send([self._fresh(longest // 8)], 2, "")
        # What a request takes besides its passes.
        overhead_s = max(self._prefill_s(1) - self._decode_s(_SHORT_TOKENS, 1), 0.0)
        for tokens in (longest // 8, longest // 4, longest // 2, longest):
            chunk = self._limits.chunk_tokens
            passes = [
                Work([(s, min(s + chunk, tokens))]) for s in range(0, tokens, chunk)
            ]
            yield Timed(passes, max(self._prefill_s(tokens) - overhead_s, 1e-6))
        for tokens in (_SHORT_TOKENS, longest // 2):
            for requests in dict.fromkeys((1, max(batch // 4, 1), batch)):
                work = Work((), [tokens + _ANSWER_TOKENS // 2] * requests)
                yield Timed([work], self._decode_s(tokens, requests))

    def _prefill_s(self, tokens: int) -> float:
        prompt = self._fresh(tokens)
        return min(self._send([prompt], 1, uuid.uuid4().hex) for _ in range(_REPEATS))

    def _decode_s(self, tokens: int, requests: int) -> float:
        """Times a decode pass by how much longer cached prompts take with an answer."""
        prompt, salt = self._fresh(tokens), uuid.uuid4().hex
        self._send([prompt], 1, salt)
        short_s, long_s = (
            min(self._send([prompt] * requests, answer, salt) for _ in range(_REPEATS))
            for answer in (2, 2 + _ANSWER_TOKENS)
        )
        return max((long_s - short_s) / _ANSWER_TOKENS, 1e-6)

    def _fresh(self, tokens: int) -> list[int]:
        return self._random.choices(_IDS, k=tokens)

    def _send(self, prompts: list[list[int]], answer_tokens: int, salt: str) -> float:
        sampling = {
            "temperature": 0,
            "max_new_tokens": answer_tokens,
            "ignore_eos": True,
        }
        more: dict[str, object] = (
            {"routed_dp_rank": 0} if self._limits.has_ranks else {}
        )
        if salt:
            more["cache_salt"] = [salt] * len(prompts)
        start_s = time.perf_counter()
        self._server.generate(input_ids=prompts, sampling_params=sampling, **more)
        return time.perf_counter() - start_s
