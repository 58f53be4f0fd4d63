"""Stops a scheduler of a server that the test has started."""

import contextlib
import fcntl
import signal

import psutil


@contextlib.contextmanager
def stopped(server, dp_rank=None):
    """Sends SIGSTOP, and SIGCONT on exit."""
    title = "sglang::scheduler" + ("" if dp_rank is None else f"_DP{dp_rank}")
    children = psutil.Process(server.pid).children(recursive=True)
    (scheduler,) = (p for p in children if "".join(p.cmdline()).startswith(title))
    (reports,) = {f.path for f in scheduler.open_files() if "sglang_loads" in f.path}
    # Stopped while it writes a report, it would keep this lock from all other ranks.
    with open(reports) as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        scheduler.send_signal(signal.SIGSTOP)
        while scheduler.status() != psutil.STATUS_STOPPED:
            pass
    try:
        yield
    finally:
        scheduler.send_signal(signal.SIGCONT)
