"""Real clients that wait in a real server's queue, and their timeouts."""

import contextlib
import json
import shutil
import socket
from urllib.parse import urlsplit

import anthropic
import openai
import pytest
import requests
from benchlib.server import free_port, running, serve
from support import clients, load
from support.clients import BODIES, patience_seen, stalled, waiting
from support.harness import FLAG
from support.routers import router

from sglang_mla_eviction.config import CONFIG_FLAG, KEEP_ALIVE_S

pytestmark = pytest.mark.slow
CHAT = BODIES["/v1/chat/completions"]
HASTY = {"x-stainless-read-timeout": "1"}
NGINX = """
daemon off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off; {folders}
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass {url}; proxy_read_timeout 3s; }}
    }}
}}
"""


def test_waiting_clients_get_their_answers_and_their_true_ttft(server):
    """The benchmark names no timeout, and so gets the default interval."""
    with patience_seen(server) as seen:
        clients.check_waiting_clients(server, server, 5, hold_s=KEEP_ALIVE_S + 0.5)
    assert seen == [] and "keep_alive is on after 9.5 s" in server.log


@pytest.mark.parametrize("route", BODIES)
def test_each_api_gets_what_its_clients_count(server, route):
    with stalled(server), clients.open_stream(server, route, headers=HASTY) as reply:
        chunks = reply.iter_content(None)
        *_, previous, last = (next(chunks) for _ in range(3))
        assert reply.headers["content-type"].startswith("text/event-stream")
    expected = {
        "/v1/messages": b"event: ping",
        "/v1/responses": b"event: response.in_progress",
    }
    assert last == previous and last.split(b"\n")[0] == expected.get(route, b"")
    load.eventually(lambda: not waiting(server))


@contextlib.contextmanager
def paused(server):
    """Requests wait before they are tokenized, and so before their length is known."""
    server.post("/pause_generation", {"mode": "in_place"}, headers=load.ADMIN)
    try:
        yield
    finally:
        server.post("/continue_generation", {}, headers=load.ADMIN)


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_an_early_error_has_its_status_and_a_late_one_its_message(server, api):
    client, text = clients.openai_client(server), "w9 " * 20_000
    if api == "chat":
        create = client.chat.completions.create
        body = CHAT | {"messages": [{"role": "user", "content": text}]}
    else:
        create, body = client.completions.create, clients.GREEDY | {"prompt": text}
    with pytest.raises(openai.BadRequestError) as early:
        create(**body, stream=True)
    with paused(server):
        stream = create(**body, stream=True, extra_headers=HASTY)
    with pytest.raises(openai.APIError, match="Input length") as late:
        list(stream)
    assert late.value.body == early.value.body


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_is_aborted_before_sglang_would_look(server, stream):
    address, start = urlsplit(server.url), len(server.log)
    with stalled(server):
        with contextlib.ExitStack() as connections:
            for route in BODIES:
                body = json.dumps(clients.body_for(server, route) | {"stream": stream})
                head = f"POST {route} HTTP/1.1\r\nHost: {address.netloc}\r\n"
                head += f"Content-Type: application/json\r\nContent-Length: {len(body)}"
                connection = socket.create_connection((address.hostname, address.port))
                connections.enter_context(connection)
                connection.sendall(f"{head}\r\n\r\n{body}".encode())
            load.eventually(lambda: waiting(server) == len(BODIES))
        load.eventually(lambda: not waiting(server))
    # SGLang logs this when its own poll finds the hang-up.
    assert "disconnected" not in server.log[start:]
    assert "Traceback" not in server.log[start:]


def test_the_scheduler_learns_the_timeout_of_a_client_that_does_not_stream(server):
    message = {"model": "tiny", "messages": clients.MESSAGES, "max_tokens": 4}
    with patience_seen(server) as seen:
        client = clients.openai_client(server, timeout=61)
        client.chat.completions.create(**CHAT, extra_body={"custom_params": {"a": 1}})
        client.completions.create(**BODIES["/v1/completions"], timeout=62.5, n=2)
        client.responses.create(**clients.body_for(server, "/v1/responses"), timeout=63)
        clients.anthropic_client(server, timeout=64).messages.create(**message)
        clients.anthropic_client(server).messages.create(**message)
        clients.openai_client(server, timeout=None).chat.completions.create(**CHAT)
        for header in ("soon", "nan", "-1", "65"):
            headers = {"X-Stainless-Timeout": header}
            server.post("/generate", BODIES["/generate"], headers=headers)
        server.post("/generate", BODIES["/generate"])
    # With n=2, SGLang first sends the prompt alone.
    assert seen == [61, 62.5, 62.5, 62.5, 63, 64, anthropic.DEFAULT_TIMEOUT.read, 65]


@pytest.mark.matrix
class TestBehindProxies:
    @pytest.fixture(scope="class")
    def workers(self, tiny_model):
        flags = (FLAG, CONFIG_FLAG, '{"keep_alive_s": 0.5}', *load.POOL)
        flags += ("--tokenizer-worker-num", 2, "--served-model-name", "tiny")
        with serve(tiny_model, *flags, env=load.PROBES) as server:
            load.eventually(lambda: server.log.count("startup complete") == 2, 120)
            yield server

    def test_several_tokenizer_workers(self, workers):
        clients.check_waiting_clients(workers, workers, 3, hold_s=4)
        # Each on a connection of its own, so that both workers get some.
        with patience_seen(workers) as seen:
            for _ in range(16):
                workers.post("/generate", BODIES["/generate"], headers=HASTY)
        assert seen == [1] * 16

    def test_sglangs_router(self, workers):
        with router([workers], ranks=1) as front:
            clients.check_waiting_clients(workers, front, 3, hold_s=4)
            self.check_hang_up(workers, front)
            with patience_seen(workers) as seen:
                front.post("/v1/chat/completions", CHAT, headers=HASTY)
        assert seen == [], "The router now passes the header on. Update the guide."

    def test_nginx(self, workers):
        program, port = shutil.which("nginx"), free_port()
        assert program, "This test needs nginx, from Debian's package of that name."
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        folders = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
        config = NGINX.format(folders=folders, port=port, url=workers.url)
        (path := workers.folder / "nginx.conf").write_text(config)
        command = program, "-p", workers.folder, "-c", path, "-e", "stderr"
        with running(command, port, lambda front: front.answers("/ready")) as front:
            clients.check_waiting_clients(workers, front, 3, hold_s=4)
            self.check_hang_up(workers, front)
            # It does cut a silent reply.
            with stalled(workers), pytest.raises(requests.HTTPError, match="504"):
                front.post("/v1/chat/completions", CHAT)

    @staticmethod
    def check_hang_up(server, front):
        with stalled(server):
            with clients.open_stream(front, "/v1/chat/completions"):
                load.eventually(lambda: waiting(server))
            load.eventually(lambda: not waiting(server))
