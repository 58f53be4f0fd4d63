"""Streams and events for the CPU, ordered as a GPU orders them.

Copies run late, in a thread for each stream. Waiting for an event never blocks the
caller: it only orders the stream's later work. The model runs in the caller's thread,
so it has to call `finish_earlier_work` before it touches what a copy may use.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch


class Event:
    def __init__(self) -> None:
        self.work: frozenset[Future] = frozenset()

    def record(self, stream: "Stream | None" = None) -> None:
        self.work = (stream or torch.cpu.current_stream()).work

    def wait(self, stream: "Stream | None" = None) -> None:
        (stream or torch.cpu.current_stream()).wait_event(self)

    def query(self) -> bool:
        return all(step.done() for step in self.work)

    def synchronize(self) -> None:
        for step in self.work:
            step.result()


class Stream:
    # Before each copy. A test may set it on one stream, at any time.
    delay_s = 0.0

    def __init__(self, priority: int = -1) -> None:
        # What has to finish before the next step.
        self.work: frozenset[Future] = frozenset()
        self._thread = ThreadPoolExecutor(1, "stream")

    def submit(self, step: Callable[[], None], delay_s: float = 0) -> None:
        earlier = self.record_event()

        def run() -> None:
            earlier.synchronize()
            time.sleep(delay_s)
            with torch.inference_mode():
                step()

        self.work = frozenset([self._thread.submit(run)])

    def record_event(self) -> Event:
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        # A step that has failed stays, so that the next wait raises its error.
        work = self.work | event.work
        self.work = frozenset(s for s in work if not s.done() or s.exception())

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def query(self) -> bool:
        return self.record_event().query()

    def synchronize(self) -> None:
        self.record_event().synchronize()


def install(delay_s: float) -> None:
    """Replaces torch's, which do nothing. It must come before any stream is made."""
    Stream.delay_s = delay_s
    torch.cpu.Stream, torch.cpu.Event = Stream, Event
    torch.cpu._default_cpu_stream = torch.cpu._current_stream = Stream()


def is_installed() -> bool:
    return torch.cpu.Stream is Stream


def submit_copy(copy: Callable[[], None]) -> None:
    """Queues it on the current stream, or with torch's own streams runs it at once."""
    if is_installed():
        stream = torch.cpu.current_stream()
        stream.submit(copy, stream.delay_s)
    else:
        copy()


def finish_earlier_work() -> None:
    # On a CPU, SGLang replaces the `synchronize` of the scheduler's stream.
    torch.cpu.current_stream().record_event().synchronize()
