"""One run: a trace's clients against a Scheduler."""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import math
import multiprocessing
import os
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import cast

from sglang.srt.configs.model_config import is_deepseek_v4
from sglang.srt.utils.common import ceil_align

from ...config import parse_config, places_prefills
from ...features.base import Status
from ..isolation import isolate
from ..routing import STICKY_METHODS, Router, StickyRouter
from ..sizing.model_config import load_mla_model
from ..traces.tokens import answer_length, ending_at_a_block
from ..traces.trace import TraceRequest
from .clients import Clients
from .controller import ControllerRouter
from .decode_server import DisaggregatedClients, reserved_tokens
from .flags import parse_flags
from .hardware import ModelCosts, Work, step_seconds
from .node import Delivery, PassDone, RankReady, SimulatedNode
from .pools import PoolSizes, pool_sizes
from .rank import Rank, Stopped
from .scenario import Scenario
from .scheduler import build_scheduler, size_host_states
from .store import Store
from .timeline import Timeline

# SGLang reserves room for at most this much of an answer.
_RESERVED_ANSWER_TOKENS = 4096
# SGLang's default --max-running-requests is at least _MAX_RUNNING, which would take
# gigabytes of request table for long contexts. So the table gets about _TABLE_SLOTS
# slots, within these limits on its rows.
_MIN_RUNNING, _MAX_RUNNING, _TABLE_SLOTS = 256, 2048, 1 << 26
# 4 GiB.
_MAX_TABLE_SLOTS = 1 << 30


class SimulatedServer:
    """Builds one rank's Scheduler. A node's other ranks are forks of this process."""

    def __init__(self, scenario: Scenario):
        model, costs = load_mla_model(scenario.model_path), scenario.costs()
        if scenario.pool_tokens < scenario.page_size:
            raise ValueError(
                f"A pool of {scenario.pool_tokens:,} tokens holds no page of "
                f"{scenario.page_size:,}."
            )
        isolate(in_tree=is_deepseek_v4(model.hf_config))
        self._scenario, requests = scenario, scenario.trace.requests
        if costs.state_bytes or model.is_hybrid_swa:
            requests = [
                ending_at_a_block(r, scenario.trace.block_size) for r in requests
            ]
        self._asked_tokens = max(_RESERVED_ANSWER_TOKENS, *map(answer_length, requests))
        asked_tokens = None if scenario.exact_lengths else self._asked_tokens
        self.rank = Rank(scenario.trace.block_size, asked_tokens)
        given, keep_alive_s, config = parse_flags(scenario.flags), 0.0, None
        if given.enable_mla_aware_eviction:
            config = parse_config(given.mla_eviction_config)
            keep_alive_s = config.keep_alive_interval_s
        pools = pool_sizes(scenario, given, config)
        self.sharing = pools.sharing
        self._routing = scenario.routing
        is_prefill = scenario.decode_pool_tokens is not None
        if is_prefill and self._routing == "auto" and not places_prefills(config):
            self._routing = "follow_bootstrap_room"
        self.storage = scenario.storage if given.hicache_storage_backend else None
        if self.storage and (costs.state_bytes or model.is_hybrid_swa):
            raise ValueError(
                "Cannot simulate --hicache-storage-backend for a model with recurrent "
                "states or sliding windows. Drop it."
            )
        # The ranks that share a host tier make the same decisions, so one Scheduler
        # with the enlarged tier simulates them all.
        size_host_states(pools.host_state_ratio)
        flags = self._flags(given, pools)
        self.scheduler = build_scheduler(model, flags, self.rank, is_prefill)
        self.clock = self.rank.clock
        self.clock.replace_real_time()
        self.rank.attach(self.scheduler, costs, scenario.fast_forward)
        self._requests = list(filter(self._fits, requests))
        self.too_large = len(requests) - len(self._requests)
        if not self._requests:
            raise ValueError(
                f"No request fits a pool of {scenario.pool_tokens:,} tokens and a "
                f"context of {self.scheduler.max_req_len:,}."
            )
        is_drained = self.storage is not None and self.storage.is_drained
        sizes = scenario.replicas, scenario.attn_dp_size
        pass_s = functools.partial(
            step_seconds,
            scenario.node.hardware,
            costs,
            scenario.speculation,
            scenario.attn_dp_size,
        )
        load = self._requests, scenario.load, keep_alive_s, is_drained
        if is_prefill:
            self.clients: Clients = DisaggregatedClients(scenario, pass_s, *load)
        else:
            self.clients = Clients(*load)
        self.store = self._store(costs)
        self.node = SimulatedNode(
            self.clients, self._router(), *sizes, pass_s, self.store
        )

    def _store(self, costs: ModelCosts) -> Store | None:
        """Builds the store. Each GPU reads every page, except that a page is read once
        for all GPUs that share a host copy or split the page under DCP."""
        if self.storage is None:
            return None
        scenario = self._scenario
        gpus = scenario.gpus_per_replica // scenario.attn_dp_size
        page_bytes = scenario.page_size * costs.bytes_per_token * costs.dcp_size
        readers = gpus // self.sharing.ranks // costs.dcp_size
        return Store(self.storage, page_bytes, max(readers, 1))

    def run(self, should_stop: Callable[[], bool | None] = lambda: None) -> Timeline:
        """Serves the load, and calls `should_stop` between passes. With one rank, a
        second call resumes where the first stopped."""
        # Garbage collection would walk all of SGLang's objects, and so copy the memory
        # pages that forked ranks share.
        gc.freeze()
        if self._scenario.ranks == 1:
            self.rank.call_node = lambda message: self.node.receive(0, message)[0][1]
            self.rank.should_stop = should_stop
            self._run_rank()
        else:
            self._run_ranks(should_stop)
        return self.clients.timeline

    def _run_rank(self) -> None:
        with contextlib.suppress(Stopped):
            self.scheduler.run_event_loop()

    def check_features(self) -> None:
        """Raises RuntimeError if a feature fell back, which voids the result."""
        runtime = getattr(self.scheduler, "mla_eviction", None)
        features = runtime.features if runtime else {}
        if failed := [n for n, f in features.items() if f.status is Status.FAILED]:
            names = " and ".join(failed).capitalize()
            raise RuntimeError(f"{names} hit a bug and fell back; see above.")

    def _run_ranks(self, should_stop: Callable[[], bool | None]) -> None:
        pipes: list[Connection] = []
        for _ in range(self._scenario.ranks):
            ours, theirs = multiprocessing.Pipe()
            pipes.append(ours)
            if not os.fork():
                # So that each rank sees its pipe close when this process ends.
                for pipe in pipes:
                    pipe.close()
                self._run_forked_rank(theirs)
            theirs.close()
        try:
            self._answer_ranks(pipes, should_stop)
        except (EOFError, ConnectionError) as error:
            raise ChildProcessError(
                "A simulated rank's process died. If memory ran out, lower --jobs, or "
                "simulate fewer clients."
            ) from error
        for pipe in pipes:
            pipe.close()
        for _ in pipes:
            os.wait()

    def _answer_ranks(
        self, pipes: list[Connection], should_stop: Callable[[], bool | None]
    ) -> None:
        running = dict(zip(pipes, range(len(pipes)), strict=True))
        while running and not should_stop():
            for pipe in cast(list[Connection], wait(list(running))):
                if isinstance(message := pipe.recv(), Exception):
                    raise message
                if message is None:
                    del running[pipe]
                    continue
                for rank, reply in self.node.receive(running[pipe], message):
                    pipes[rank].send(reply)

    def _run_forked_rank(self, pipe: Connection) -> None:
        def call_node(message: RankReady | Work) -> Delivery | PassDone:
            pipe.send(message)
            return pipe.recv()

        self.rank.call_node = call_node
        try:
            self._run_rank()
            self.check_features()
            pipe.send(None)
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send(error)
        finally:
            os._exit(0)

    def _router(self) -> Router:
        """Our placement, when enabled, replaces even a sticky router."""
        scenario, ranks = self._scenario, self._scenario.ranks
        if ranks == 1:
            return Router(ranks)
        controller = ControllerRouter(self.scheduler, self.rank, ranks)
        if controller.reads_loads:
            self.rank.report_loads()
        if scenario.routing in STICKY_METHODS and not controller.has_placement:
            return StickyRouter(scenario.routing, ranks, scenario.load.seed)
        return controller

    def _flags(self, given: argparse.Namespace, pools: PoolSizes) -> list[str]:
        scenario = self._scenario
        longest = max(request.input_length for request in scenario.trace.requests)
        # SGLang reserves a few tokens of the context length.
        enough = min(longest, scenario.pool_tokens) + self._asked_tokens + 8
        context = min(given.context_length or enough, enough)
        defaults = ["--log-level", "error", "--random-seed", 0]
        # SGLang divides `chunk` and `running` among the ranks of DP attention.
        chunk = given.chunked_prefill_size or scenario.node.chunked_prefill_size
        running = given.max_running_requests
        running = running and max(running // scenario.attn_dp_size, 1)
        sizes = [
            *(
                "--max-total-tokens",
                scenario.pool_tokens,
                "--page-size",
                scenario.page_size,
            ),
            *("--context-length", context),
            *("--chunked-prefill-size", chunk // scenario.attn_dp_size),
            *("--max-running-requests", self._rows(running, context)),
        ]
        if self._routing not in STICKY_METHODS:
            sizes += "--load-balance-method", self._routing
        if given.hicache_storage_backend:
            # The `sim` backend needs no service, and none of its methods is called.
            sizes += "--hicache-storage-backend", "sim"
        if pools.state_slots is not None:
            sizes += "--max-mamba-cache-size", pools.state_slots
        sizes += "--hicache-size", 0, "--hicache-ratio", pools.host_ratio
        return [str(word) for word in (*defaults, *scenario.flags, *sizes)]

    def _rows(self, max_running: int | None, context: int) -> int:
        """Returns the request table's rows, one of `context` slots per request."""
        usual = max(_MIN_RUNNING, min(_TABLE_SLOTS // context, _MAX_RUNNING))
        most = max(1, _MAX_TABLE_SLOTS // context)
        rows = min(max_running or min(usual, most), self._most_in_flight())
        if rows > most:
            raise ValueError(
                f"With contexts of {context:,} tokens, a simulation has memory for "
                f"--max-running-requests {most} at most."
            )
        return rows

    def _most_in_flight(self) -> int:
        """Allows for repeated sessions and retries that overlap the originals."""
        load = self._scenario.load
        return (len(self._scenario.trace.requests) + (load.clients or 0)) * (
            load.tries or 1
        )

    def _fits(self, request: TraceRequest) -> bool:
        scheduler, prompt = self.scheduler, request.input_length
        page, answer = scheduler.page_size, answer_length(request)
        return (
            prompt < scheduler.max_req_input_len
            and prompt + answer <= scheduler.max_req_len
            and ceil_align(prompt, page) + answer + page
            < scheduler.max_total_num_tokens
            and reserved_tokens(request)
            <= (self._scenario.decode_pool_tokens or math.inf)
        )
