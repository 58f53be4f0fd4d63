"""Retention hints as clients send them."""

from sglang_mla_eviction.hints import parsing


def action(kind=parsing.ACTION_TYPE, version="1", **payload):
    fields = {"action_id": "a", "action_type": kind, "action_version": version}
    return fields | {"payload": payload}


def envelope(*actions):
    return {"protocol_version": "1", "message_id": "m", "actions": list(actions)}
