"""Reads a hint, and the time, from a request."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from sglang.srt.managers import io_struct
from sglang.srt.managers.kv_hints import KvHintAction, KvHintsEnvelope

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req

ACTION_TYPE, ACTION_VERSION = "mla_eviction.retain", "1"
CUSTOM_PARAM = "mla_eviction_retain_seconds"
MAX_SECONDS = 3600
STAMP_TYPE = "mla_eviction.received"

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_SECONDS)]


def retain_seconds(req: Req) -> float | None:
    """0 says that the context won't return. Raises ValueError on a malformed hint."""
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


def stamp(received: Iterable[Any]) -> None:
    """On the rank that receives requests, so that all ranks go by its clock."""
    action = KvHintAction(
        action_id="",
        action_type=STAMP_TYPE,
        action_version=ACTION_VERSION,
        payload={"at_s": time.monotonic()},
    )
    for item in received:
        is_batch = isinstance(item, io_struct.BatchTokenizedGenerateReqInput)
        for req in item.batch if is_batch else (item,):
            if isinstance(req, io_struct.TokenizedGenerateReqInput):
                hints = req.kv_hints or KvHintsEnvelope(
                    protocol_version="", message_id=""
                )
                actions = [*hints.actions, action]
                req.kv_hints = msgspec.structs.replace(hints, actions=actions)


def stamped_s(req: Req) -> float | None:
    """The stamp is the last action, so a client cannot forge it."""
    actions = req.kv_hints.actions if req.kv_hints else ()
    if actions and actions[-1].action_type == STAMP_TYPE:
        return actions[-1].payload["at_s"]
    return None
