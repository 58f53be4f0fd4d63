"""One rank's Scheduler, with a node in place of the other processes of a server."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from sglang.srt.managers import io_struct
from sglang.srt.sampling.sampling_params import SamplingParams

from .clients import Send
from .node import Ended, Prefilled, Report
from .passes import Passes
from .simulated_time import SimulatedTime
from .tokens import prompt_and_answer

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

    from .hardware import ModelCosts, Work


def request_id(turn: int, attempt: int) -> str:
    """An abort takes every request whose id starts with its own."""
    return f"{turn}.{attempt}."


def turn_and_attempt(rid: str) -> tuple[int, int]:
    turn, attempt, _ = rid.split(".")
    return int(turn), int(attempt)


class Rank:
    # Sends the node a message, and returns its reply.
    ask: Callable[[Report | Work], Any]

    def __init__(self, block_tokens: int, asked_tokens: int | None):
        """With no `asked_tokens`, clients ask for exactly their answer's length."""
        self._block_tokens, self._asked_tokens = block_tokens, asked_tokens
        self.clock = SimulatedTime()
        self.answers: dict[str, array] = {}
        self._news: list[Prefilled | Ended] = []
        self.watch: Callable[[], bool | None] = lambda: None

    def attach(
        self, scheduler: Scheduler, costs: ModelCosts, fast_forward: bool
    ) -> None:
        Passes(
            scheduler, self.answers, costs.prefill, fast_forward, self._step, self._note
        )

    def _step(self, work: Work) -> int:
        self.clock.now_s, skipped = self.ask(work)
        return skipped

    def _note(self, rid: str, *progress: Any) -> None:
        self._news.append(Prefilled(*turn_and_attempt(rid), *progress))

    # ---- What the Scheduler calls ----

    def recv_requests(self, local_reqs: Sequence[object] = ()) -> list[object]:
        acts = None
        if not self.watch():
            news, self._news = self._news, []
            self.clock.now_s, acts = self.ask(Report(news, bool(self.answers)))
        if acts is None:
            raise Stopped
        return [
            *local_reqs,
            *(
                self.request(act)
                if isinstance(act, Send)
                else io_struct.AbortReq(rid=request_id(*act))
                for act in acts
            ),
        ]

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

    def request(self, sent: Send) -> io_struct.TokenizedGenerateReqInput:
        rid = request_id(sent.turn, sent.attempt)
        prompt, answer = prompt_and_answer(sent.request, sent.turn, self._block_tokens)
        self.answers[rid] = answer
        sampling = SamplingParams(
            max_new_tokens=self._asked_tokens or len(answer),
            ignore_eos=self._asked_tokens is None,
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
            cache_salt=str(sent.lap) if sent.lap else None,
            **dict.fromkeys(
                ("input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")
            ),
        )

    def _end(self, rid: str, aborted: bool) -> None:
        if self.answers.pop(rid, None) is not None:
            self._news.append(Ended(*turn_and_attempt(rid), aborted))


class Stopped(Exception):
    """Ends the Scheduler's loop between two passes."""
