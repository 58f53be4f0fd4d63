"""SGLang's router, started as the guide says."""

import contextlib
import re
import shlex
import sys
from pathlib import Path

from benchlib.server import free_port, running

GUIDE = Path(__file__).parents[3] / "docs/guide.md"


@contextlib.contextmanager
def router(servers, ranks, flags=()):
    """The guide's command, with our own workers and ports."""
    (typed,) = re.findall(r"\nsmg (.*?)--worker-urls", GUIDE.read_text(), flags=re.S)
    port = free_port()
    command = [Path(sys.executable).with_name("smg")]
    command += shlex.split(typed.replace("\\\n", " "))
    command += [*flags, "--port", port, "--prometheus-port", free_port()]
    command += ["--worker-urls", *(server.url for server in servers)]
    assert command.count("127.0.0.1") == 2

    def has_all_ranks(server):
        workers = server.answers("/readiness") and server.get("/workers").json()
        return workers and sum(w["is_healthy"] for w in workers["workers"]) == ranks

    with running(command, port, has_all_ranks) as server:
        yield server
