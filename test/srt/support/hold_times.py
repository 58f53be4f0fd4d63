"""Checks that a real server tells each request's hold time, and only a held one's.

The server needs our flag, metrics, the probes and `--admin-api-key admin`.
"""

import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor

from benchlib.server import greedy

from support import load

KEY = "mla_hold_s"
LOG_FLAGS = ("--log-requests", "--log-requests-level", 0)
LOG_FLAGS += ("--enable-request-time-stats-logging",)
BOUND_S = 0.3
OLDEST_WAIT = "sglang:mla_admission_oldest_wait_seconds"


def held_rid():
    return f"until-due-{uuid.uuid4().hex}"


def alone(server, **fields):
    for token, new_tokens in ((12, 1), (13, 60)):
        reply = server.generate([token] * 300, new_tokens, rid=held_rid(), **fields)
        yield reply["meta_info"]


def streamed(server, **fields):
    body = greedy([14] * 300, 5) | {"rid": held_rid(), "stream": True} | fields
    lines = server.post("/generate", body).text.splitlines()
    *earlier, last = (json.loads(e[6:]) for e in lines if e.startswith("data: {"))
    assert not any(KEY in chunk["meta_info"] for chunk in earlier)
    return last["meta_info"]


def batch_beside_a_stream(server, **fields):
    """The stream's outputs share their messages with those of the held requests."""
    body = greedy([15] * 4, 600) | {"rid": "beside", "stream": True} | fields
    stream = server.post("/generate", body, stream=True).iter_lines()
    next(stream)
    prompts = [[16] * 300, [17] * 4, [18] * 300]
    rids = [held_rid(), uuid.uuid4().hex, held_rid()]
    batch = server.generate(prompts, 3, rid=rids, **fields)
    server.post("/abort_request", {"rid": "beside"}, headers=load.ADMIN)
    assert not any(KEY.encode() in line for line in stream)
    return [reply["meta_info"] for reply in batch]


def ended_by(end, server, token, **fields):
    """Calls `end` with the id of a request that is being held."""
    load.eventually(lambda: load.total(server, OLDEST_WAIT) == 0)
    with ThreadPoolExecutor(1) as client:
        rid = held_rid()
        held = client.submit(server.generate, [token] * 300, 2, rid=rid, **fields)
        load.eventually(lambda: load.total(server, OLDEST_WAIT) > 0)
        end(rid)
    return held.result()["meta_info"]


def check(server, **fields):
    """Returns the last `meta_info` of each request."""

    def abort(rid):
        server.post("/abort_request", {"rid": rid}, headers=load.ADMIN)

    def switch_off(_):
        assert load.update(server, admission=0)

    assert load.update(server, max_hold_s=BOUND_S)
    # Admission holds nothing before it has timed some prefills.
    for token in range(20, 28):
        server.generate([token] * 300, 1, **fields)
    found = [*alone(server, **fields), streamed(server, **fields)]
    found += batch_beside_a_stream(server, **fields)

    assert load.update(server, max_hold_s=0)
    found.append(aborted := ended_by(abort, server, 19, **fields))
    reason = {"type": "abort", "message": "Abort in waiting queue"}
    assert aborted["finish_reason"] == reason
    found.append(ended_by(switch_off, server, 10, **fields))
    assert load.update(server, admission=1, max_hold_s=None)

    for meta_info in found:
        if meta_info["id"].startswith("until-due"):
            assert type(meta_info[KEY]) is float and meta_info[KEY] > 0
        else:
            assert KEY not in meta_info
    return found


def check_logs(server, meta_infos):
    """Needs LOG_FLAGS. The request log may have either format."""

    def logged(kind, rid):
        line = rf"^.*(?:{kind}).*{rid}.*$"
        found = load.eventually(lambda: re.search(line, server.log, re.M))
        seconds = re.search(rf"{KEY}\W+([\d.]+)", found[0])
        return seconds and float(seconds[1])

    for meta_info in meta_infos:
        seconds, rid = meta_info.get(KEY), meta_info["id"]
        assert logged(r"Finish: |request\.finished", rid) == seconds
        if meta_info["finish_reason"]["type"] != "abort":
            assert logged("ReqTimeStats", rid) == seconds
