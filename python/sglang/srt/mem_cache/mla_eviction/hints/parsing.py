"""Reads a hint from a request."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import msgspec

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req

ACTION_TYPE, ACTION_VERSION = "mla_eviction.retain", "1"
CUSTOM_PARAM = "mla_eviction_retain_seconds"
MAX_SECONDS = 3600

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_SECONDS)]


def retain_seconds(req: Req) -> float | None:
    """Returns the hinted seconds, where 0 says that the context won't return.
    Raises ValueError on a malformed hint."""
    values = []
    for action in req.kv_hints.actions if req.kv_hints else ():
        if action.action_type == ACTION_TYPE:
            if action.action_version != ACTION_VERSION:
                raise ValueError(f"`action_version` must be {ACTION_VERSION!r}")
            values.append(action.payload.get("seconds"))
    if isinstance(params := req.sampling_params.custom_params, dict):
        values += [params[CUSTOM_PARAM]] if CUSTOM_PARAM in params else []
    if len(values) > 1:
        raise ValueError("a request may carry one hint")
    return msgspec.convert(values[0], _Seconds) if values else None
