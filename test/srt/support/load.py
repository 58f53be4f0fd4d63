"""Multi-turn load for real servers, and one stock server's answers to it."""

import ast
import contextlib
import json
import random
import re
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchlib import agents
from benchlib.server import serve
from prometheus_client.parser import text_string_to_metric_families

from sglang_cpu_platform.model import VOCAB

POOL_TOKENS = 2048
POOL = ("--max-total-tokens", POOL_TOKENS)
NEW_TOKENS = 6
AGENTS = {"context_tokens": 900, "agents": 8, "turns": 6}
ADMIN = {"Authorization": "Bearer admin"}
# Loads probes.py into each scheduler.
PROBES = {
    "PYTHONPATH": str(Path(__file__).parents[1]),
    "CPU_PLATFORM_IMPORT": "support.probes",
}


def _prompts():
    """Several pools' worth: conversations, one-offs and a shared system prompt."""
    draw = random.Random(0)

    def words(low, high):
        return draw.choices(range(8, VOCAB), k=draw.randint(low, high))

    system = words(70, 70)
    conversations = [system + words(20, 150) for _ in range(12)]
    for step in range(96):
        if step % 2:
            yield words(30, 200)
        else:
            conversations[step // 2 % 12] += words(5, 30)
            yield list(conversations[step // 2 % 12])


PROMPTS = list(_prompts())
CHATS = [" ".join(f"w{token}" for token in prompt) for prompt in PROMPTS[:24]]


class StockRun(NamedTuple):
    outputs: list
    cached_tokens: int
    chat_replies: list
    info: dict
    log: str
    metrics: str
    agents_outputs: list


def stock_run(model):
    with serve(model, *POOL, "--page-size", 16, "--enable-metrics") as server:
        outputs, cached = send(server, threads=1)
        info, metrics = server.get("/server_info").json(), server.get("/metrics").text
        replies = chat(server)
        # One at a time, since outputs do not depend on who else is served.
        turns = agents.run(server, **AGENTS, at_once=1)
        more = info, server.log, metrics, [turn.output for turn in turns]
        return StockRun(outputs, cached, replies, *more)


def send(server, threads=8, prompts=PROMPTS, fields=lambda index: {}):
    """Returns each prompt's output, and the total of cached tokens."""

    def one(index):
        return server.generate(prompts[index], NEW_TOKENS, **fields(index))

    with ThreadPoolExecutor(threads) as pool:
        replies = list(pool.map(one, range(len(prompts))))
    cached = sum(reply["meta_info"]["cached_tokens"] for reply in replies)
    return [reply["output_ids"] for reply in replies], cached


def chat(server):
    def one(text):
        body = {
            "model": "tiny",
            "messages": [{"role": "user", "content": text}],
            "temperature": 0,
            "max_tokens": NEW_TOKENS,
            "stream": True,
        }
        lines = server.post("/v1/chat/completions", body).text.splitlines()
        chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        return "".join(c["choices"][0]["delta"].get("content") or "" for c in chunks)

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(one, CHATS))


def abort_one(server, prompt, **fields):
    """Starts a long answer, and aborts it after its first token."""
    rid = uuid.uuid4().hex
    sampling = {"max_new_tokens": 400, "ignore_eos": True}
    body = {
        "rid": rid,
        "input_ids": prompt,
        "sampling_params": sampling,
        "stream": True,
        **fields,
    }
    with server.post("/generate", body, stream=True) as reply:
        lines = reply.iter_lines()
        next(lines)
        server.post("/abort_request", {"rid": rid}, headers=ADMIN)
        list(lines)


def flush(server):
    server.post("/flush_cache?timeout=60", {}, headers=ADMIN)


def stress(server, stock, fields=lambda index: {}):
    """Concurrent load with aborts, then a flush, then more; outputs must be stock's."""
    with ThreadPoolExecutor(1) as background:
        aborts = background.map(
            lambda i: abort_one(server, PROMPTS[i], **fields(i)), range(4)
        )
        assert send(server, fields=fields)[0] == stock.outputs
        list(aborts)
    flush(server)
    assert send(server, prompts=PROMPTS[:40], fields=fields)[0] == stock.outputs[:40]
    assert "impl=MLARadixCache" in server.log
    assert "hit a bug" not in server.log


def samples(server, name):
    """A metric's (labels, value) pairs."""
    families = text_string_to_metric_families(server.get("/metrics").text)
    found = (sample for family in families for sample in family.samples)
    return [(sample.labels, sample.value) for sample in found if sample.name == name]


def total(server, name, **labels):
    values = [v for have, v in samples(server, name) if labels.items() <= have.items()]
    assert values, f"no {name} with {labels}"
    return sum(values)


def eventually(check, seconds=40):
    """Returns the first true result of `check`."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


def inject(server, fault, **fields):
    """Needs a server started with PROBES."""
    server.generate([9], 1, rid=f"inject-{fault}-{uuid.uuid4().hex}", **fields)


def probe_reports(server, ranks=1, groups=1):
    """Each rank's (cache group, digest of its victims, counts)."""
    seen = len(server.log)
    for group in range(groups):
        inject(server, "report", routed_dp_rank=group if groups > 1 else None)

    def reports():
        found = re.findall(r"probe group=(\d+) digest=(\w+) (.*)", server.log[seen:])
        return len(found) == ranks and found

    return [(g, d, ast.literal_eval(counts)) for g, d, counts in eventually(reports)]


def update(server, **keys):
    """Whether all ranks took it. The server needs `--admin-api-key admin`."""
    body = {"server_args": {f"mla_eviction_{key}": keys[key] for key in keys}}
    return all(server.post("/set_internal_state", body, headers=ADMIN).json())


def states(server):
    return server.get("/server_info", headers=ADMIN).json()["internal_states"]


def audit(server):
    assert update(server, audit=1)
    return [state["mla_eviction_audit"] for state in states(server)]


def is_active(server, key="active"):
    return all(state["mla_eviction"][key] for state in states(server))


def why_standing_aside(server, feature):
    """The reason, which the log, /server_info and /metrics must all give."""
    ours = states(server)[0]["mla_eviction"]
    entry = ours["features"][feature]
    assert entry["status"] == "standing_aside" and not ours[feature]
    assert f"{feature} stands aside: {entry['reason']}." in server.log
    assert total(server, f"sglang:mla_{feature}_active") == 0
    labels = {"feature": feature, "reason": entry["reason"]}
    assert total(server, "sglang:mla_standing_aside", **labels) > 0
    return entry["reason"]


@contextlib.contextmanager
def flipping(server, *keys, every_s=0.4):
    """Sets these switches at random, mostly to 1, and leaves them there."""
    draw, done = random.Random(0), threading.Event()

    def flip():
        while keys and not done.wait(every_s):
            assert update(server, **{key: int(draw.random() < 0.7) for key in keys})

    with ThreadPoolExecutor(1) as background:
        flips = background.submit(flip)
        try:
            yield
        finally:
            done.set()
    flips.result()
    assert update(server, **dict.fromkeys(keys, 1))
