"""A client's timeout, from its header to the scheduler's request."""

import contextvars
from array import array

import pytest

from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.req import Req
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang_mla_eviction.extension.client_timeout import (
    PATIENCE_S,
    add_patience,
    patience_s,
    timeout_in,
)

READ, TOTAL = "x-stainless-read-timeout", "x-stainless-timeout"


def scheduled(seconds, custom_params=None, processor=None):
    unused = "input_text input_embeds mm_inputs token_type_ids token_ids_logprob"
    request = TokenizedGenerateReqInput(
        **dict.fromkeys(unused.split()),
        input_ids=array("q", [1]),
        sampling_params=SamplingParams(custom_params=custom_params),
        custom_logit_processor=processor,
        return_logprob=False,
        logprob_start_len=0,
        top_logprobs_num=0,
        stream=False,
    )
    context = contextvars.copy_context()
    context.run(PATIENCE_S.set, seconds)
    context.run(add_patience, request)
    with get_context().override_server_args():
        return Req("rid", "", request.input_ids, request.sampling_params)


@pytest.mark.parametrize(
    "headers, seconds",
    [
        ({}, None),
        ({READ: "600"}, 600),
        ({TOTAL: "2.5"}, 2.5),
        ({READ: "60.0", TOTAL: "600"}, 60),
        ({READ: "soon", TOTAL: "600"}, 600),
    ],
)
def test_the_read_timeout_comes_first(headers, seconds):
    assert timeout_in(headers) == seconds


@pytest.mark.parametrize(
    "text", ["", "NOT_GIVEN", "None", "5 s", "0", "-3", "nan", "inf", "1e999"]
)
def test_a_malformed_header_is_ignored(text):
    assert timeout_in({READ: text, TOTAL: text}) is None


def test_it_arrives_beside_the_clients_own_parameters():
    own = {"thinking_budget": 5}
    req = scheduled(60.0, own)
    assert patience_s(req) == 60 and patience_s(scheduled(60.0)) == 60
    assert req.sampling_params.custom_params.items() > own.items()
    assert own == {"thinking_budget": 5}


def test_a_request_without_it_is_unchanged():
    for req in scheduled(None), scheduled(60.0, processor="one with no parameters"):
        assert patience_s(req) is None and req.sampling_params.custom_params is None


@pytest.mark.parametrize("value", ["5", True, -1.0, float("nan"), [1.0]])
def test_a_bad_value_in_the_clients_own_parameters_is_ignored(value):
    (key,) = scheduled(60.0).sampling_params.custom_params
    assert patience_s(scheduled(None, {key: value})) is None
