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
HELD = "sglang:mla_admission_held_requests"
OLDEST_WAIT = "sglang:mla_admission_oldest_wait_seconds"


def held_rid():
    return f"until-due-{uuid.uuid4().hex}"


def abort(server, rid):
    server.post("/abort_request", {"rid": rid}, headers=load.ADMIN)


def post_and_hold(server, body, held=1, end=None):
    """Returns the reply. The hold has no bound, so that it happens at any machine's
    speed, until `end` is called or, without one, a bound is set."""
    assert load.update(server, max_hold_s=0)
    load.eventually(lambda: load.total(server, HELD) == 0)
    with ThreadPoolExecutor(1) as client:
        reply = client.submit(server.post, "/generate", body)
        load.eventually(
            lambda: load.total(server, HELD) == held and load.total(server, OLDEST_WAIT)
        )
        if end is None:
            assert load.update(server, max_hold_s=0.01)
        else:
            end()
    return reply.result()


def check(server, **fields):
    """Returns the last `meta_info` of each request."""

    def body(token, new_tokens, tokens=300):
        return greedy([token] * tokens, new_tokens) | {"rid": held_rid()} | fields

    def meta_info(body, end=None):
        return post_and_hold(server, body, end=end).json()["meta_info"]

    # Admission holds nothing before it has timed some prefills.
    for token in range(20, 28):
        server.generate([token] * 300, 1, **fields)
    found = [meta_info(body(12, 1)), meta_info(body(13, 60))]

    lines = post_and_hold(server, body(14, 5) | {"stream": True}).text.splitlines()
    *earlier, last = (json.loads(e[6:]) for e in lines if e.startswith("data: {"))
    assert not any(KEY in chunk["meta_info"] for chunk in earlier)
    found.append(last["meta_info"])

    # This stream's outputs share their messages with those of the batch.
    beside = body(15, 600, tokens=4) | {"rid": "beside", "stream": True}
    next(stream := server.post("/generate", beside, stream=True).iter_lines())
    batch = body(0, 3) | {"rid": [held_rid(), uuid.uuid4().hex, held_rid()]}
    batch["input_ids"] = [[16] * 300, [17] * 4, [18] * 300]
    found += [each["meta_info"] for each in post_and_hold(server, batch, 2).json()]
    abort(server, "beside")
    assert not any(KEY.encode() in line for line in stream)

    aborted = body(19, 2)
    found.append(meta_info(aborted, lambda: abort(server, aborted["rid"])))
    reason = {"type": "abort", "message": "Abort in waiting queue"}
    assert found[-1]["finish_reason"] == reason
    found.append(meta_info(body(10, 2), lambda: load.update(server, admission=0)))
    assert load.update(server, admission=1, max_hold_s=None)

    were_held = [each["id"].startswith("until-due") for each in found]
    assert [KEY in each for each in found] == were_held, found
    holds_s = [each[KEY] for each in found if KEY in each]
    assert {*map(type, holds_s)} == {float} and holds_s[0] > 0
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
