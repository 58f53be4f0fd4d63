"""The message in which a scheduler names the streams that it has."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import msgspec

from sglang.srt.managers.io_struct import HealthCheckOutput

from ..extension.client_timeout import may_stream

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req


def heartbeats(reqs: Iterable[Req]) -> Iterator[HealthCheckOutput]:
    """One for each HTTP worker that has a stream among `reqs`."""
    rids: defaultdict[str | None, list[str]] = defaultdict(list)
    for req in reqs:
        if may_stream(req):
            rids[req.http_worker_ipc].append(req.rid)
    for worker, own in rids.items():
        # Every front end can decode and relay this type, and stock's ignore it.
        text = msgspec.json.encode(own).decode()
        yield HealthCheckOutput(rid=text, http_worker_ipc=worker)


def named_in(message: HealthCheckOutput) -> list[str]:
    """SGLang's own answer to a health check names none."""
    return msgspec.json.decode(message.rid or "[]", type=list[str])
