"""One run: a trace's clients against a Scheduler."""

from __future__ import annotations

import gc
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.managers import io_struct
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.utils.common import ceil_align

from ...traces.trace import Request, Trace
from .clients import Clients, Load, Timeline
from .clock import Clock
from .flags import parse_flags
from .hardware import DEFAULT_NODE, NODES, ModelCosts, Node
from .isolation import isolate
from .passes import Passes
from .scheduler import build_scheduler
from .tokens import answer_length, prompt_and_answer

# SGLang reserves room for at most this much of an answer.
_RESERVED_ANSWER_TOKENS = 4096
# SGLang's default is the second or more, which would take gigabytes of request table
# for long contexts. Between the two, the table gets this many slots.
_MIN_RUNNING, _MAX_RUNNING, _TABLE_SLOTS = 256, 2048, 1 << 26
# 4 GiB.
_MAX_TABLE_SLOTS = 1 << 30
# While requests wait and nothing runs, the clock moves on by this share of the stall.
_STALL_STEP, _MIN_STALL_STEP_S, _MAX_STALL_S = 0.02, 0.001, 3600


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    trace: Trace
    pool_tokens: int
    page_size: int = 64
    # SGLang's, with ours among them if the run is to have it.
    flags: Sequence[str] = ()
    load: Load = Load()
    node: Node = NODES[DEFAULT_NODE]
    # Clients ask for exactly their answer's length, as a load generator's do. Otherwise
    # all ask for the same, so that the Scheduler cannot know it.
    exact_lengths: bool = False
    # False runs each decode pass through the Scheduler.
    strides: bool = True


class SimulatedServer:
    """To the Scheduler, it is the other processes of a server."""

    def __init__(self, setup: Setup, model: ModelConfig, costs: ModelCosts):
        if setup.pool_tokens < setup.page_size:
            raise ValueError(
                f"A pool of {setup.pool_tokens:,} tokens holds no page of "
                f"{setup.page_size:,}."
            )
        isolate()
        self._setup, self.clock = setup, Clock()
        requests = setup.trace.requests
        self._asked_tokens = max(_RESERVED_ANSWER_TOKENS, *map(answer_length, requests))
        self.scheduler = build_scheduler(model, self._flags(costs), self)
        self._requests = list(filter(self._fits, requests))
        if not self._requests:
            raise ValueError(
                f"No request fits a pool of {setup.pool_tokens:,} tokens and a context "
                f"of {self.scheduler.max_req_len:,}."
            )
        self.clients = Clients(self._requests, setup.load)
        self._answers: dict[str, array] = {}
        self._passes = Passes(
            self.scheduler,
            self.clock,
            self.clients,
            self._answers,
            setup.node.hardware,
            costs,
            setup.strides,
        )
        self._seen_passes, self._active_s = 0, 0.0

    def run(self, watch: Callable[[], bool | None] = lambda: None) -> Timeline:
        """Calls `watch` between passes, and stops early if that returns True."""
        self._watch = watch
        # Collections would walk all of SGLang, and copy the pages shared by a fork.
        gc.freeze()
        self.clock.replace_real_time()
        self.scheduler.run_event_loop()
        return self.clients.timeline

    def _flags(self, costs: ModelCosts) -> list[str]:
        setup, given = self._setup, parse_flags(self._setup.flags)
        longest = max(request.input_length for request in setup.trace.requests)
        # SGLang keeps a few tokens of the context to itself.
        enough = min(longest, setup.pool_tokens) + self._asked_tokens + 8
        context = min(given.context_length or enough, enough)
        defaults = (
            *("--log-level", "error", "--random-seed", 0, "--hicache-ratio", 2),
            *("--chunked-prefill-size", setup.node.chunked_prefill_size),
        )
        sizes = [
            *("--max-total-tokens", setup.pool_tokens, "--page-size", setup.page_size),
            *("--context-length", context),
            *(
                "--max-running-requests",
                self._rows(given.max_running_requests, context),
            ),
        ]
        if given.hicache_size > 0:
            # Gigabytes of the real model's latents.
            tokens = given.hicache_size * 1e9 / costs.bytes_per_token
            sizes += "--hicache-size", 0, "--hicache-ratio", tokens / setup.pool_tokens
        return [str(word) for word in (*defaults, *setup.flags, *sizes)]

    def _rows(self, max_running: int | None, context: int) -> int:
        """Of the table that has a slot for each running request's each token."""
        usual = max(_MIN_RUNNING, min(_TABLE_SLOTS // context, _MAX_RUNNING))
        most = max(1, _MAX_TABLE_SLOTS // context)
        rows = min(max_running or min(usual, most), len(self._setup.trace.requests))
        if rows > most:
            raise ValueError(
                f"With contexts of {context:,} tokens, a simulation has memory for "
                f"--max-running-requests {most} at most."
            )
        return rows

    def _fits(self, request: Request) -> bool:
        scheduler, prompt = self.scheduler, request.input_length
        page, answer = scheduler.page_size, answer_length(request)
        return (
            prompt < scheduler.max_req_input_len
            and prompt + answer <= scheduler.max_req_len
            and ceil_align(prompt, page) + answer + page
            < scheduler.max_total_num_tokens
        )

    # ---- What the Scheduler calls ----

    def recv_requests(self, local_reqs: Sequence[Any] = ()) -> list[Any]:
        idle = self._seen_passes == self.scheduler.forward_ct
        self._seen_passes = self.scheduler.forward_ct
        # An idle pass comes last, for SGLang checks its pools for leaks in those.
        if self._watch() or (idle and not self.clients.unfinished):
            self.scheduler.gracefully_exit = True
            return []
        if idle and self.clients.in_flight:
            self._wait_out_a_stall()
        else:
            if idle:
                self.clock.now_s = max(self.clock.now_s, self.clients.next_s)
            self._active_s = self.clock.now_s
        return [*local_reqs, *map(self._request, self.clients.send(self.clock.now_s))]

    def has_pending(self) -> bool:
        return False

    def wait_for_progress(self) -> None:
        """`recv_requests` does the waiting."""

    def send_output(self, output: Any, _: Any = None) -> None:
        if isinstance(output, io_struct.AbortReq):
            self._end(output.rid, aborted=True)
        elif isinstance(output, io_struct.BatchTokenIDOutput):
            for rid, reason in zip(output.rids, output.finished_reasons, strict=True):
                if reason is not None:
                    self._end(rid, aborted=reason["type"] == "abort")

    def _wait_out_a_stall(self) -> None:
        stalled_s = self.clock.now_s - self._active_s
        if stalled_s > _MAX_STALL_S:
            raise ValueError(
                f"With these flags the Scheduler left {self.clients.in_flight:,} "
                "requests waiting for a simulated hour, and ran nothing."
            )
        step_s = max(_MIN_STALL_STEP_S, _STALL_STEP * stalled_s)
        until_s = min(self.clock.now_s + step_s, self.clients.next_s)
        self.clock.now_s = max(self.clock.now_s, until_s)

    def _request(self, index: int) -> io_struct.TokenizedGenerateReqInput:
        setup, rid = self._setup, str(index)
        prompt, answer = prompt_and_answer(
            self._requests[index], index, setup.trace.block_size
        )
        self._answers[rid] = answer
        sampling = SamplingParams(
            max_new_tokens=len(answer) if setup.exact_lengths else self._asked_tokens,
            ignore_eos=setup.exact_lengths,
        )
        sampling.normalize(None)
        return io_struct.TokenizedGenerateReqInput(
            rid=rid,
            input_ids=prompt,
            sampling_params=sampling,
            input_text="",
            stream=False,
            return_logprob=False,
            logprob_start_len=-1,
            top_logprobs_num=0,
            **dict.fromkeys(
                ("input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")
            ),
        )

    def _end(self, rid: str, aborted: bool) -> None:
        if self._answers.pop(rid, None) is not None:
            self.clients.end(int(rid), self.clock.now_s, aborted)
