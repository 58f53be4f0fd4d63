"""Real clients that wait in a real server's queue, and their timeouts."""

import contextlib
import itertools
import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import anthropic
import openai
import pytest
import requests
import transformers
from benchlib.server import free_port, greedy, running, serve
from support import clients, load
from support.clients import BODIES, patience_seen, stalled, waiting
from support.harness import FLAG
from support.routers import router
from support.server_flags import TWO_CORES
from support.stopping import stopped

from sglang_cpu_platform.model import VOCAB
from sglang_mla_eviction.config import CONFIG_FLAG, KEEP_ALIVE_S

pytestmark = pytest.mark.slow
CHAT = BODIES["/v1/chat/completions"]
HASTY = {"x-stainless-read-timeout": "1"}
INTERVAL_S, HEALTH_TIMEOUT_S = 0.5, 2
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


def listen(server, route="/v1/chat/completions", **fields):
    """The chunks that a client gets, which gives up after 3 s of silence."""
    body = BODIES[route] | {"stream": True} | fields
    with requests.post(server.url + route, json=body, stream=True, timeout=3) as reply:
        yield from reply.iter_content(None)


def outlasts_the_timeout(chunks):
    """Whether as many keep-alives come as fill the health timeout three times."""
    count = round(3 * HEALTH_TIMEOUT_S / INTERVAL_S)
    try:
        return [*itertools.islice(chunks, count)] == [b"\n\n"] * count
    except (requests.Timeout, requests.ConnectionError) as error:
        assert "timed out" in str(error)
        return False


def impatient(model, *flags, env=None, config=f'{{"keep_alive_s": {INTERVAL_S}}}'):
    common = (
        FLAG,
        CONFIG_FLAG,
        config,
        "--max-total-tokens",
        16384,
        "--admin-api-key",
        "admin",
    )
    timeout = {"SGLANG_HEALTH_CHECK_TIMEOUT": str(HEALTH_TIMEOUT_S)}
    return serve(model, *common, *flags, env=load.PROBES | timeout | (env or {}))


@pytest.mark.matrix
class TestOneScheduler:
    @pytest.fixture(scope="class")
    def server(self, tiny_model):
        with impatient(tiny_model, "--chunked-prefill-size", 64) as server:
            yield server

    @pytest.mark.parametrize("fields", [{}, {"n": 2}], ids=str)
    def test_they_end_while_it_is_stopped_and_not_while_it_waits(self, server, fields):
        with stalled(server):
            assert outlasts_the_timeout(chunks := listen(server, **fields))
            with stopped(server):
                assert not outlasts_the_timeout(chunks)

    def test_they_go_on_while_admission_holds_a_request(self, server):
        assert load.update(server, max_hold_s=0)
        assert outlasts_the_timeout(listen(server, "/generate", rid="until-due"))
        load.eventually(lambda: not waiting(server))

    def test_they_go_on_through_a_long_prefill(self, server):
        body = greedy([9] * 16_000, 1) | {"text": None}
        assert outlasts_the_timeout(listen(server, "/generate", **body))

    def test_they_end_for_a_request_that_it_never_took_in(self, server):
        server.generate([9], 1)
        with stopped(server):
            assert not outlasts_the_timeout(listen(server, "/generate"))
            # By now it is known to be silent, so no status is sent either.
            with pytest.raises(requests.ReadTimeout):
                next(listen(server))

    def test_a_pause_counts_as_life_and_still_fails_the_health_check(self, server):
        with stalled(server):
            next(queued := listen(server))
            with paused(server):
                assert outlasts_the_timeout(listen(server))
                assert not server.answers("/health_generate")
        assert b"[DONE]" in b"".join(queued)


@pytest.mark.matrix
def test_the_requests_own_rank_counts_with_several_tokenizer_workers(tiny_model):
    flags = ("--dp-size", 2, "--tokenizer-worker-num", 2, "--max-queued-requests", 64)
    env = TWO_CORES | {"SGLANG_USE_PICKLE_IPC": "0"}
    with impatient(tiny_model, *flags, env=env) as server:
        load.eventually(lambda: server.log.count("startup complete") == 2, 120)
        with stalled(server), ThreadPoolExecutor(8) as threads:
            # Placement deals them out, so the HTTP workers do not know their ranks.
            streams = [listen(server) for _ in range(8)]
            assert all(threads.map(outlasts_the_timeout, streams))
            waiting_on = [each["num_waiting_reqs"] for each in clients.loads(server)]
            with stopped(server, dp_rank=1):
                alive = sum(threads.map(outlasts_the_timeout, streams))
            assert alive == waiting_on[0] and all(waiting_on)
        # A queue with a limit may refuse it, so it gets no status before it is in.
        server.generate([9], 1, routed_dp_rank=0)
        with stopped(server, dp_rank=1), pytest.raises(requests.ReadTimeout):
            next(listen(server, routed_dp_rank=1))


@pytest.mark.matrix
def test_the_flag_has_no_effect_on_a_model_without_mla(tiny_model, tmp_path):
    shutil.copytree(tiny_model, model := tmp_path / "llama")
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=VOCAB, num_hidden_layers=1, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(model)
    with impatient(model, "--dp-size", 2, env=TWO_CORES, config="{}") as server:
        assert f"{FLAG} has no effect" in server.log
        for state in load.states(server):
            features = state["mla_eviction"]["features"].values()
            assert "on" not in [feature["status"] for feature in features]
        with paused(server), pytest.raises(requests.ReadTimeout):
            clients.open_stream(server, "/v1/completions", headers=HASTY, timeout=3)
        # Stock ignores this field.
        server.post("/v1/chat/completions", CHAT | {"data_parallel_rank": 2})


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
