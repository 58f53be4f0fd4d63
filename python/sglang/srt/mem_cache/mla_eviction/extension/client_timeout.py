"""Carries a client's timeout from its HTTP header to the scheduler."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
    from sglang.srt.managers.req import Req

# The `openai` and `anthropic` Python clients send the first header. The same vendors'
# SDKs for other languages send the second.
_HEADERS = ("x-stainless-read-timeout", "x-stainless-timeout")
# The timeout travels in `custom_params`, like SGLang's own private keys, so it reaches
# every rank without a change to the wire format.
_KEY = "__sglang_client_timeout_s"
# The client's timeout. The HTTP server sets it in the task that handles the request.
PATIENCE_S: ContextVar[float | None] = ContextVar("patience_s", default=None)


def timeout_in(headers: Mapping[str, str]) -> float | None:
    """Returns the seconds of silence after which the client says it will hang up."""
    for name in _HEADERS:
        try:
            seconds = float(headers[name])
        except (KeyError, ValueError):
            continue
        if _is_valid(seconds):
            return seconds
    return None


def add_patience(request: TokenizedGenerateReqInput) -> None:
    """Writes `PATIENCE_S` into a request that is about to go to the scheduler."""
    if (seconds := PATIENCE_S.get()) is None:
        return
    params = request.sampling_params
    # Do not replace None with a dict if a custom logit processor would see the change.
    if params.custom_params is not None or request.custom_logit_processor is None:
        params.custom_params = {**(params.custom_params or {}), _KEY: seconds}


def patience_s(req: Req) -> float | None:
    """Returns the client's timeout, or None if there is none or keep-alives reset it.

    Without streaming, the timeout covers the whole answer. All ranks get the same
    value. The value is the client's own claim, and may be false.
    """
    params = req.sampling_params.custom_params
    seconds = params.get(_KEY) if isinstance(params, dict) else None
    return seconds if isinstance(seconds, float) and _is_valid(seconds) else None


def may_stream(req: Req) -> bool:
    """Whether the request's client may be receiving keep-alives."""
    # A stream with n > 1 first sends a prefill-only request, which has `stream` off.
    return req.stream or req.sampling_params.max_new_tokens == 0


def _is_valid(seconds: float) -> bool:
    return 0 < seconds < math.inf
