"""Runs independent cells of a comparison on the machine's cores."""

from __future__ import annotations

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import psutil

from .traces.progress import progress_bar

Cell = TypeVar("Cell")
Outcome = TypeVar("Outcome")
# Takes the share of a cell that is done, from 0 to 1.
Progress = Callable[[float], None]

_WORKER_BYTES = 1 << 30
_POLL_S = 0.5


def run_cells(
    work: Callable[[Cell, Progress], Outcome],
    cells: Sequence[Cell],
    jobs: int | None = None,
) -> list[Outcome]:
    """`work(cell, progress)` for each cell, in order. The first error ends them all.

    Each cell gets a new fork of this process, so it shares the traces and imports that
    are here already, and may change SGLang's globals. Only outcomes are pickled.
    """
    context = multiprocessing.get_context("fork")
    jobs = jobs or _usable_cores()
    shares = context.RawArray("d", len(cells))
    waiting = list(reversed(range(len(cells))))
    running: dict[Any, tuple[int, Any]] = {}
    outcomes: dict[int, Outcome] = {}

    def serve(index: int, pipe: Connection) -> None:
        # The parent ends its workers on Ctrl-C.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        parent = os.getppid()

        def progress(share: float) -> None:
            shares[index] = share
            if os.getppid() != parent:
                os._exit(1)

        try:
            pipe.send((work(cells[index], progress), None))
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send((None, error))

    with progress_bar(f"{len(cells)} runs", len(cells)) as bar:
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    index, (ours, theirs) = waiting.pop(), context.Pipe(duplex=False)
                    process = context.Process(target=serve, args=(index, theirs))
                    process.start()
                    theirs.close()
                    running[ours] = index, process
                for pipe in wait(list(running), _POLL_S):
                    index, process = running.pop(pipe)
                    outcomes[index], shares[index] = _collect(pipe, process), 1
                bar.update(max(0, min(sum(shares), len(cells)) - bar.n))
        finally:
            for _, process in running.values():
                process.kill()
                process.join()
    return [outcomes[index] for index in range(len(cells))]


def _usable_cores() -> int:
    fit = psutil.virtual_memory().available // _WORKER_BYTES
    return max(1, min(len(os.sched_getaffinity(0)), fit))


def _collect(pipe: Any, process: Any) -> Any:
    try:
        outcome, error = pipe.recv()
    except EOFError:
        process.join()
        raise ChildProcessError(
            f"A worker ended with status {process.exitcode}. If memory ran out, lower "
            "--jobs."
        ) from None
    finally:
        # It may have left threads running, which would keep it alive.
        process.kill()
        process.join()
        pipe.close()
    if error is not None:
        raise error
    return outcome
