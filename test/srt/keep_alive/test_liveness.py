"""When a keep-alive may be sent, by SGLang's own messages and locks."""

import asyncio
import contextvars
from array import array
from types import SimpleNamespace

import pytest

from sglang.srt.managers import io_struct
from sglang.srt.managers.req import Req
from sglang.srt.managers.tokenizer_manager import ReqState
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.utils.aio_rwlock import RWLock
from sglang.srt.utils.common import TypeBasedDispatcher
from sglang_mla_eviction.keep_alive.heartbeats import heartbeats, named_in
from sglang_mla_eviction.keep_alive.liveness import STREAM, Liveness, Stream


def scheduled(rid, stream=True, **fields):
    with get_context().override_server_args():
        return Req(rid, "", array("q", [1]), SamplingParams(), stream=stream, **fields)


class FrontEnd:
    """What a tokenizer manager has, and one stream."""

    def __init__(self, timeout_s=3600, max_queued_requests=None):
        self.is_pause, self.last_receive_tstamp, self.rid_to_state = False, 0.0, {}
        self.model_update_lock = RWLock()
        self.server_args = SimpleNamespace(max_queued_requests=max_queued_requests)
        self._result_dispatcher = TypeBasedDispatcher([])
        self.liveness, self.stream = Liveness(self, timeout_s), Stream()

    def dispatch(self, rid):
        unused = "input_text input_embeds mm_inputs token_type_ids token_ids_logprob"
        request = io_struct.TokenizedGenerateReqInput(
            **dict.fromkeys(unused.split()),
            rid=rid,
            input_ids=array("q", [1]),
            sampling_params=SamplingParams(),
            return_logprob=False,
            logprob_start_len=0,
            top_logprobs_num=0,
            stream=True,
        )
        self.rid_to_state[rid] = ReqState([], False, asyncio.Event(), None, None)
        context = contextvars.copy_context()
        context.run(STREAM.set, self.stream)
        context.run(self.liveness.on_dispatch, request)

    def hear_of(self, rid):
        self._result_dispatcher(*heartbeats([scheduled(rid)]))

    def allows(self):
        """A keep-alive that would send the status, and one after it."""
        return [self.liveness.may_keep_alive(self.stream, has) for has in (False, True)]


def test_the_status_is_kept_for_an_error_before_the_request_is_sent():
    assert (front := FrontEnd()).allows() == [False, True]
    front.dispatch("own")
    assert front.allows() == [True, True]


def test_under_a_queue_limit_the_status_waits_until_the_request_is_in():
    (front := FrontEnd(max_queued_requests=8)).dispatch("own")
    front.hear_of("other")
    front._result_dispatcher(io_struct.HealthCheckOutput())
    assert front.allows() == [False, True]
    front.hear_of("own")
    assert front.allows() == [True, True]


def test_a_route_that_runs_a_tool_between_requests_needs_no_scheduler():
    (front := FrontEnd(timeout_s=0)).dispatch("own")
    assert front.allows() == [False, False]
    del front.rid_to_state["own"]
    assert front.allows() == [False, True]


def test_a_request_that_waits_for_new_weights_is_kept_alive():
    asyncio.run((front := FrontEnd()).model_update_lock.acquire_writer())
    assert front.allows() == [True, True]


@pytest.mark.parametrize("rid", ["plain", 'a "quote",\n'])
def test_each_worker_hears_of_its_own_streams(rid):
    reqs = [scheduled(rid, http_worker_ipc="a"), scheduled("2", http_worker_ipc="b")]
    reqs.append(scheduled("3", stream=False, http_worker_ipc="c"))
    sent = map(
        io_struct.msgpack_decode, map(io_struct.msgpack_encode, heartbeats(reqs))
    )
    assert {m.http_worker_ipc: named_in(m) for m in sent} == {"a": [rid], "b": ["2"]}
