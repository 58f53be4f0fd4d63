"""Real clients of each streaming API, and a way to make a server keep them waiting."""

import asyncio
import contextlib
import re
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import requests

from support import load

PROMPT = load.CHATS[1]
MESSAGES = [{"role": "user", "content": PROMPT}]
GREEDY = {"model": "tiny", "temperature": 0}
SAMPLING = {"temperature": 0, "max_new_tokens": 4}
BODIES = {
    "/generate": {"text": PROMPT, "sampling_params": SAMPLING},
    "/v1/chat/completions": GREEDY | {"messages": MESSAGES, "max_tokens": 4},
    "/v1/completions": GREEDY | {"prompt": PROMPT, "max_tokens": 4},
    "/v1/messages": GREEDY | {"messages": MESSAGES, "max_tokens": 4},
    "/v1/responses": GREEDY | {"input": PROMPT, "max_output_tokens": 4},
}
BENCHMARK_BACKENDS = {
    "sglang": "/generate",
    "sglang-oai": "/v1/completions",
    "sglang-oai-chat": "/v1/chat/completions",
}


def body_for(server, route):
    """Only the Responses API insists on the model's true name."""
    if route != "/v1/responses":
        return BODIES[route]
    return BODIES[route] | {"model": server.get("/v1/models").json()["data"][0]["id"]}


def openai_client(server, **options):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="none", max_retries=0, **options
    )


def anthropic_client(server, **options):
    return anthropic.Anthropic(
        base_url=server.url, api_key="none", max_retries=0, **options
    )


def chat(server, **options):
    completions = openai_client(server, **options).chat.completions
    with completions.stream(**BODIES["/v1/chat/completions"]) as stream:
        stream.until_done()
        return stream.current_completion_snapshot.choices[0].message.content


def completion(server, **options):
    completions = openai_client(server, **options).completions
    chunks = completions.create(**BODIES["/v1/completions"], stream=True)
    return "".join(chunk.choices[0].text for chunk in chunks)


def response(server, **options):
    responses = openai_client(server, **options).responses
    with responses.stream(**body_for(server, "/v1/responses")) as events:
        return "".join(e.delta for e in events if e.type.endswith("output_text.delta"))


def message(server, **options):
    body = dict(BODIES["/v1/messages"])
    extra = {"temperature": body.pop("temperature")}
    messages = anthropic_client(server, **options).messages
    with messages.stream(**body, extra_body=extra) as stream:
        return stream.get_final_text()


SDK_CALLS = (chat, completion, response, message)


def benchmark(server, backend):
    """One request by the client of `sglang.benchmark.serving`."""
    from sglang.benchmark.traffic_requests import ASYNC_REQUEST_FUNCS, RequestFuncInput

    url = server.url + BENCHMARK_BACKENDS[backend]
    # SGLang's router refuses a stream that has the benchmark's `best_of`.
    more = {"best_of": None} if backend == "sglang-oai" else {}
    request = RequestFuncInput(PROMPT, url, 1, 4, "tiny", None, None, more)
    return asyncio.run(ASYNC_REQUEST_FUNCS[backend](request))


def open_stream(server, route, **options):
    body = body_for(server, route) | {"stream": True}
    return requests.post(server.url + route, json=body, stream=True, **options)


def waiting(server):
    return sum(each["num_waiting_reqs"] for each in loads(server))


def loads(server):
    return server.get("/v1/loads").json()["loads"]


@contextlib.contextmanager
def stalled(server):
    """Keeps all requests in the waiting queue. Needs a server started with PROBES."""
    (marker := server.folder / "stall").touch()
    try:
        yield
    finally:
        marker.unlink()


@contextlib.contextmanager
def patience_seen(server):
    """Yields a list, which at the end has the patience of each request that had any."""
    start, seen = len(server.log), []
    yield seen
    seen += map(float, re.findall(r"probe patience (\S+)", server.log[start:]))


def check_waiting_clients(server, front, read_timeout_s, hold_s):
    """Clients of `front` wait in `server`'s queue, and must get their usual answers."""
    answers = [call(front) for call in SDK_CALLS]
    with ThreadPoolExecutor(8) as threads, stalled(server):
        calls = [threads.submit(c, front, timeout=read_timeout_s) for c in SDK_CALLS]
        runs = [threads.submit(benchmark, front, name) for name in BENCHMARK_BACKENDS]
        load.eventually(lambda: waiting(server) == len(calls + runs))
        time.sleep(hold_s)
        released = time.perf_counter()
    assert [call.result() for call in calls] == answers and all(answers)
    for run in (run.result() for run in runs):
        assert run.success and run.generated_text, run.error
        assert run.start_time + run.ttft > released
