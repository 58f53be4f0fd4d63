"""Runs independent tasks in forks of this process, on the machine's cores."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TypeVar, cast

import psutil

from .progress import progress_bar

Task = TypeVar("Task")
Output = TypeVar("Output")
# Takes the share of a task that is done, from 0 to 1.
Progress = Callable[[float], None]

_WORKER_BYTES = 1 << 30
_POLL_S = 0.5


def run_in_workers(
    work: Callable[[Task, Progress], Output],
    tasks: Sequence[Task],
    jobs: int | None = None,
) -> list[Output]:
    """Returns `work(task, progress)` for each task. The first error ends them all.

    Each task gets a new fork of this process, so it shares the traces and imports that
    are here already, and may change SGLang's globals. Only outputs are pickled.
    """
    context = multiprocessing.get_context("fork")
    jobs = jobs or _usable_cores()
    shares = context.RawArray("d", len(tasks))
    waiting = list(reversed(range(len(tasks))))
    running: dict[Connection, tuple[int, BaseProcess]] = {}
    outputs: dict[int, Output] = {}

    def serve(index: int, pipe: Connection) -> None:
        # The parent ends its workers on Ctrl-C.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # A collection would visit all of SGLang, and copy the pages that forks share.
        gc.freeze()
        parent = os.getppid()

        def progress(share: float) -> None:
            shares[index] = share
            if os.getppid() != parent:
                os._exit(1)

        try:
            pipe.send((work(tasks[index], progress), None))
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send((None, error))

    with progress_bar(f"{len(tasks)} runs", len(tasks)) as bar:
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    index, (ours, theirs) = waiting.pop(), context.Pipe(duplex=False)
                    process = context.Process(target=serve, args=(index, theirs))
                    process.start()
                    theirs.close()
                    running[ours] = index, process
                for pipe in cast(list[Connection], wait(list(running), _POLL_S)):
                    index, worker = running.pop(pipe)
                    outputs[index] = cast(Output, _collect(pipe, worker))
                    shares[index] = 1
                bar.update(max(0, min(sum(shares), len(tasks)) - bar.n))
        finally:
            for _, worker in running.values():
                worker.kill()
                worker.join()
    return [outputs[index] for index in range(len(tasks))]


def _usable_cores() -> int:
    fit = psutil.virtual_memory().available // _WORKER_BYTES
    return max(1, min(len(os.sched_getaffinity(0)), fit))


def _collect(pipe: Connection, process: BaseProcess) -> object:
    try:
        output, error = pipe.recv()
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
    return output
