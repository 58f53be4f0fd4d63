"""Connects a rank's Scheduler to the simulated node, instead of to other processes."""

from __future__ import annotations

import math
import time
from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

from sglang.srt.managers import io_struct
from sglang.srt.managers.load_snapshot import IntakeCounter, LoadSnapshot
from sglang.srt.sampling.sampling_params import SamplingParams

from ..traces.tokens import END_OF_TEXT, prompt_and_answer
from .clients import Reserved, Send
from .model import SimulatedModel
from .node import Bootstrapping, Delivery, Ended, Event, PassDone, Prefilled, RankReady
from .storage_threads import StorageThreads

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

    from .hardware import ModelCosts, Work


def request_id(turn: int, attempt: int) -> str:
    """The id ends with a dot, since SGLang's abort matches request ids by prefix."""
    return f"{turn}.{attempt}."


def turn_and_attempt(rid: str) -> tuple[int, int]:
    turn, attempt, _ = rid.split(".")
    return int(turn), int(attempt)


class SimulatedTime:
    """Seconds since the first request could be sent."""

    now_s = 0.0

    def replace_real_time(self) -> None:
        """Patches the `time` module, for SGLang's timeouts and aging. Each clock
        continues from its current value."""
        for name in ("monotonic", "perf_counter", "time"):
            self._replace(name, math.ceil(getattr(time, name)()))

    def _replace(self, name: str, start_s: int) -> None:
        setattr(time, name, lambda: start_s + self.now_s)
        setattr(time, f"{name}_ns", lambda: start_s * 10**9 + round(self.now_s * 1e9))


class _ReportWriter:
    """Takes the place of the Scheduler's writer of load reports."""

    def __init__(self, publish_interval: int):
        self.publish_interval, self.publish_counter = max(1, publish_interval), 0
        self.reports: list[LoadSnapshot] = []

    def write(self, report: LoadSnapshot) -> None:
        self.reports.append(report)


class Rank:
    """Stands in for the sockets between a Scheduler and the server's frontend."""

    # Sends a message to the node, and returns the node's reply.
    call_node: Callable[[RankReady | Work], Delivery | PassDone]

    def __init__(self, block_tokens: int, asked_tokens: int | None):
        """With no `asked_tokens`, clients ask for exactly their answer's length."""
        self._block_tokens, self._asked_tokens = block_tokens, asked_tokens
        self.clock = SimulatedTime()
        self.answers: dict[str, array] = {}
        self._events: list[Event] = []
        self.should_stop: Callable[[], bool | None] = lambda: None
        self._writer, self.received = _ReportWriter(1), IntakeCounter()
        self._storage: StorageThreads | None = None

    def attach(
        self, scheduler: Scheduler, costs: ModelCosts, fast_forward: bool
    ) -> None:
        self._scheduler = scheduler
        if scheduler.enable_hicache_storage:
            self._storage = StorageThreads(
                scheduler.tree_cache, lambda: self.clock.now_s
            )
        SimulatedModel(
            scheduler,
            self.answers,
            costs.prefill,
            fast_forward,
            self._step,
            self._record_prefill,
        )

    def report_loads(self) -> None:
        """Makes the Scheduler publish its load, as often as on a server."""
        interval = self._scheduler.server_args.load_snapshot_publish_interval
        self._scheduler.load_snapshot_writer = self._writer = _ReportWriter(interval)

    def _step(self, work: Work) -> int:
        start_s, writer = self.clock.now_s, self._writer
        # The node learns of new storage jobs only after this pass, so it must not skip
        # any further passes.
        if self._storage is not None and self._storage.collect():
            work = work._replace(skippable=0)
        end_s, skipped = cast(PassDone, self.call_node(work))
        # Publish the load reports that the skipped passes would have made.
        passes, interval = writer.publish_counter + skipped, writer.publish_interval
        if self._scheduler.load_snapshot_writer is not None:
            done = range(interval - writer.publish_counter, skipped + 1, interval)
            # Only the first and the last, since those in between would add nothing.
            for count in sorted({*done[:1], *done[-1:]}):
                self.clock.now_s = start_s + (end_s - start_s) * count / (skipped + 1)
                self._scheduler.publish_load_snapshot(force=True)
        writer.publish_counter, self.clock.now_s = passes % interval, end_s
        return skipped

    def _record_prefill(
        self, rid: str, flops: int, hit_tokens: int | None, gives_first_token: bool
    ) -> None:
        turn, attempt = turn_and_attempt(rid)
        self._events.append(
            Prefilled(turn, attempt, flops, hit_tokens, gives_first_token)
        )

    # ---- What the Scheduler calls ----

    def recv_requests(self, local_reqs: Sequence[object] = ()) -> list[object]:
        actions = None
        if not self.should_stop():
            events, self._events = self._events, []
            reports, self._writer.reports = self._writer.reports, []
            jobs = self._storage.take_jobs() if self._storage else ()
            reply = self.call_node(RankReady(events, bool(self.answers), reports, jobs))
            self.clock.now_s, actions, progress = cast(Delivery, reply)
            if self._storage is not None:
                for each in progress:
                    self._storage.report(each)
        if actions is None:
            raise Stopped
        received = [*local_reqs]
        for action in actions:
            if isinstance(action, Send):
                received.append(self._receive(action))
            elif isinstance(action, Reserved):
                bootstrap = self._scheduler.disagg_prefill_bootstrap_queue
                bootstrap.reserved(request_id(*action))
            else:
                received.append(io_struct.AbortReq(rid=request_id(*action)))
        return received

    def on_sender(self, rid: str) -> None:
        self._events.append(Bootstrapping(*turn_and_attempt(rid)))

    def has_pending(self) -> bool:
        return False

    def wait_for_progress(self) -> None:
        """`recv_requests` does the waiting."""

    def send_output(self, output: object, _: object = None) -> None:
        if isinstance(output, io_struct.AbortReq):
            self._end(output.rid, aborted=True)
        elif isinstance(output, io_struct.BatchTokenIDOutput):
            for rid, reason in zip(output.rids, output.finished_reasons, strict=True):
                if reason is not None:
                    self._end(rid, aborted=reason["type"] == "abort")

    def _receive(self, sent: Send) -> io_struct.TokenizedGenerateReqInput:
        request, self.answers[request.rid] = self.request(sent)
        if self._storage is not None and sent.stored_turn is not None:
            earlier = self.request(sent._replace(request=sent.stored_turn))[0]
            self._storage.preload(earlier.input_ids, earlier.cache_salt)
        return request

    def request(self, sent: Send) -> tuple[io_struct.TokenizedGenerateReqInput, array]:
        """Returns what the tokenizer would send, and the answer that is to come."""
        prompt, answer = prompt_and_answer(
            sent.request, sent.turn, self._block_tokens, sent.lap
        )
        answer[-1] = END_OF_TEXT
        namespace, priority = sent.request.namespace, sent.request.priority
        if priority is None and self._scheduler.enable_priority_scheduling:
            priority = self._scheduler.server_args.default_priority_value
        sampling = SamplingParams(
            max_new_tokens=self._asked_tokens or len(answer),
            ignore_eos=self._asked_tokens is None,
        )
        sampling.normalize(None)
        request = io_struct.TokenizedGenerateReqInput(
            rid=request_id(sent.turn, sent.attempt),
            input_ids=prompt,
            sampling_params=sampling,
            input_text="",
            stream=False,
            return_logprob=False,
            logprob_start_len=-1,
            top_logprobs_num=0,
            cache_salt=str(namespace) if namespace else None,
            priority=priority,
            **dict.fromkeys(
                ("input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")
            ),
        )
        return request, answer

    def _end(self, rid: str, aborted: bool) -> None:
        if self.answers.pop(rid, None) is not None:
            self._events.append(Ended(*turn_and_attempt(rid), aborted))


class Stopped(Exception):
    """Ends the Scheduler's loop between two passes."""
