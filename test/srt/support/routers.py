"""SGLang's router, started as the guide says."""

import contextlib
import re
import shlex
import sys
from pathlib import Path

from benchlib.server import free_port, running

GUIDE = Path(__file__).parents[3] / "docs/guide.md"


def router(servers, ranks, flags=()):
    return _router([*flags, "--worker-urls", *(each.url for each in servers)], ranks)


def disaggregated_router(prefill, decode):
    flags = "--pd-disaggregation", "--prefill", prefill.url, prefill.bootstrap_port
    return _router([*flags, "--decode", decode.url], workers=2)


@contextlib.contextmanager
def _router(flags, workers):
    """The guide's command, with our own workers and ports."""
    (typed,) = re.findall(r"\nsmg (.*?)--worker-urls", GUIDE.read_text(), flags=re.S)
    port = free_port()
    command = [Path(sys.executable).with_name("smg")]
    command += shlex.split(typed.replace("\\\n", " "))
    command += ["--port", port, "--prometheus-port", free_port(), *flags]
    assert command.count("127.0.0.1") == 2

    def has_all_workers(server):
        found = server.answers("/readiness") and server.get("/workers").json()
        return found and sum(w["is_healthy"] for w in found["workers"]) == workers

    with running(command, port, has_all_workers) as server:
        yield server
