"""Times prefill and decode passes by sending requests to a running server."""

from __future__ import annotations

import itertools
import math
import random
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from .simulate.fitting import Timed
from .simulate.hardware import Work
from .validate import HttpServer

_LONGEST_PROMPT_TOKENS, _LARGEST_BATCH = 65_536, 16
_SHORT_TOKENS, _ANSWER_TOKENS = 64, 24
# Every vocabulary has these ids, and few of them are special.
_IDS = range(100, 1000)
_FIRST_PROMPT_TOKENS, _CACHED_SHARES = 1024, (0.5, 0.95)
# A series of timings stops growing once the probe has run for _BUDGET_S, or once its
# next request would take _LONGEST_REQUEST_S.
_BUDGET_S, _LONGEST_REQUEST_S = 40, 5


class Limits(NamedTuple):
    prompt_tokens: int
    chunk_tokens: int
    page_tokens: int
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
        raise ValueError("Calibrate a server without pipelines or disaggregation.")
    if state["dcp_size"] > 1:
        raise ValueError(
            "Calibrate a server without DCP, since `simulate` adds DCP's costs itself."
        )
    pool_tokens = state["memory_usage"]["token_capacity"]
    longest = min(pool_tokens // 4, info["max_req_input_len"] - 4 * _SHORT_TOKENS)
    if longest < 4 * _SHORT_TOKENS:
        raise ValueError(
            f"This server's limits allow test prompts of only {longest} tokens, which "
            "is too short to calibrate with."
        )
    chunk_tokens = state["chunked_prefill_size"]
    return Limits(
        min(longest, _LONGEST_PROMPT_TOKENS),
        chunk_tokens if chunk_tokens and chunk_tokens > 0 else longest,
        state["page_size"],
        min(
            state["effective_max_running_requests_per_dp"],
            pool_tokens // (8 * _SHORT_TOKENS),
            _LARGEST_BATCH,
        ),
        state["attn_dp_size"],
        len(info["internal_states"]) > 1,
    )


class Probe:
    """Times requests whose forward passes are known in advance.

    Each series of requests grows until a request gets slow, so that calibration takes
    about a minute on any server.
    """

    def __init__(self, server: HttpServer, limits: Limits):
        self._server, self._limits, self._random = server, limits, random.Random(0)
        self._end_s = math.inf

    def samples(self) -> list[Timed]:
        print("Timing the server, for at most about a minute.", file=sys.stderr)
        self._end_s = time.perf_counter() + _BUDGET_S
        # The first request may compile kernels.
        self._send([self._fresh(_SHORT_TOKENS)], 2, uuid.uuid4().hex)
        samples = []
        for what, sample in self._timings():
            print(f"{what}: {1e3 * sample.seconds:,.1f} ms", file=sys.stderr)
            samples.append(sample)
        return samples

    def _timings(self) -> Iterator[tuple[str, Timed]]:
        """Starts with the timings that every fit needs, even past the time budget."""
        short = self._fresh(_SHORT_TOKENS), uuid.uuid4().hex
        # A request's fixed overhead, outside its forward passes.
        overhead_s = self._least_s(lambda: self._send([[_IDS[0]]], 1, uuid.uuid4().hex))
        self._send([short[0]], 1, short[1])
        yield (first := self._decode(*short, requests=1))
        overhead_s = max(overhead_s - first[1].seconds, 0.0)
        tokens = min(_FIRST_PROMPT_TOKENS, self._limits.prompt_tokens // 8)
        while True:
            prompt, salt = self._fresh(tokens), uuid.uuid4().hex
            yield (cold := self._prefill(prompt, 0, salt, overhead_s))
            tokens = min(4 * tokens, self._limits.prompt_tokens)
            if len(prompt) == tokens or not self._has_time(4 * cold[1].seconds):
                break
        for share in _CACHED_SHARES:
            if self._has_time(cold[1].seconds):
                yield self._prefill(prompt, int(share * len(prompt)), salt, overhead_s)
        batches = dict.fromkeys(
            (1, max(self._limits.batch // 4, 1), self._limits.batch)
        )
        for context, sizes in ((short, [*batches][1:]), ((prompt, salt), batches)):
            for requests in sizes:
                yield (last := self._decode(*context, requests))
                if not self._has_time(4 * _ANSWER_TOKENS * last[1].seconds):
                    break

    def _has_time(self, request_s: float) -> bool:
        """Whether to send a request that is expected to take this long."""
        is_quick = request_s < _LONGEST_REQUEST_S
        return is_quick and time.perf_counter() + request_s < self._end_s

    def _least_s(self, send: Callable[[], float]) -> float:
        """Tries a quick request twice, since noise only ever adds time."""
        seconds = send()
        return min(seconds, send()) if self._has_time(4 * seconds) else seconds

    def _prefill(
        self, prompt: list[int], cached_tokens: int, salt: str, overhead_s: float
    ) -> tuple[str, Timed]:
        """Times a prefill of the prompt's length, of which `cached_tokens` are cached.

        With no cached tokens, `prompt` itself is sent, and stays cached for later
        timings. Otherwise new tokens follow that prefix of `prompt`.
        """
        end, chunk = len(prompt), self._limits.chunk_tokens
        start = cached_tokens // self._limits.page_tokens * self._limits.page_tokens
        tries = itertools.count()

        def send() -> float:
            is_new = cached_tokens or next(tries)
            tokens = prompt[:start] + self._fresh(end - start) if is_new else prompt
            return self._send([tokens], 1, salt)

        passes = [Work([(s, min(s + chunk, end))]) for s in range(start, end, chunk)]
        timed = Timed(passes, max(self._least_s(send) - overhead_s, 1e-6))
        return f"Prefill of {end - start:,} tokens after {start:,} cached", timed

    def _decode(self, prompt: list[int], salt: str, requests: int) -> tuple[str, Timed]:
        """Times a decode pass, as the difference between a long and a short answer to
        the same cached prompt."""
        short_s, long_s = (
            self._least_s(partial(self._send, [prompt] * requests, answer, salt))
            for answer in (2, 2 + _ANSWER_TOKENS)
        )
        work = Work((), [len(prompt) + _ANSWER_TOKENS // 2] * requests)
        timed = Timed([work], max((long_s - short_s) / _ANSWER_TOKENS, 1e-6))
        return f"Decode pass for {requests} x {len(prompt):,} tokens", timed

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
        more["cache_salt"] = [salt] * len(prompts)
        start_s = time.perf_counter()
        self._server.generate(input_ids=prompts, sampling_params=sampling, **more)
        return time.perf_counter() - start_s
