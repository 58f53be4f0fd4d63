"""Reads SGLang's request log, alone or among the server's other output."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np

from .arrivals import build_trace
from .blocks import as_words, hash_groups
from .lines import Line, decode_lines
from .reading import (
    LOG_FLAGS,
    Duration,
    RawRequest,
    RawTrace,
    ReadOptions,
    Tokens,
    unknown_form,
)
from .trace import Trace

logger = logging.getLogger(__name__)

_EVENT = re.compile(r'"event"\s*:\s*"request\.(received|finished)"')
_LINE_DATE = re.compile(r"\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?)")
_HEALTH_CHECK = "HEALTH_CHECK"
# Log level 2 keeps this many items at each end of a prompt, with "..." between.
_KEPT_AT_LEVEL_2 = 1024

_T = TypeVar("_T")


class _Input(msgspec.Struct):
    """One request's input. In a batch, each field may be a list."""

    rid: str | list[str] | None = None
    text: str | list[str] | None = None
    input_ids: list[int | str | list[int | str]] | None = None
    sampling_params: dict[str, object] | list[dict[str, object]] | None = None
    # Requests share a prefix only if these are equal.
    cache_salt: str | list[str | None] | None = None
    extra_key: str | list[str | None] | None = None
    lora_path: str | list[str | None] | None = None
    priority: int | None = None


class _Meta(msgspec.Struct):
    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    e2e_latency: Duration = 0.0


class _Output(msgspec.Struct):
    output_ids: list[int | str] | None = None
    meta_info: _Meta = msgspec.field(default_factory=_Meta)


class _LogEvent(msgspec.Struct):
    event: str
    obj: _Input
    rid: str | list[str] | None = None
    timestamp: str | None = None
    out: _Output = msgspec.field(default_factory=_Output)


class _Prompt(NamedTuple):
    rid: str | None
    tokens: list[int]
    namespace: tuple[str | None, ...]
    priority: int | None
    samples: int


def read(lines: Iterable[Line], name: str, options: ReadOptions) -> Trace:
    log = _Log(name, options)
    for line, event in decode_lines(log.events(lines), _LogEvent):
        log.add(line, event)
    return log.trace()


class _Log:
    """Pairs each request's two log lines: its arrival, and its end with the answer."""

    def __init__(self, name: str, options: ReadOptions):
        self._raw, self._options = RawTrace(name), options
        self._unfinished: dict[str, RawRequest] = {}
        self._answered = 0
        self._namespaces: dict[tuple[str | None, ...], int] = {}
        # A request with n > 1 finishes under a new id for each sample, and those
        # samples replace the request.
        self._replaced: set[int] = set()
        self._warnings: Counter[str] = Counter()
        self._line_date: str | None = None

    def events(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Yields the JSON of the lines that are request events."""
        first, found = None, False
        for line in lines:
            first = first or str(line)
            if event := _EVENT.search(line.text):
                start = max(0, line.text.find("{", 0, event.start()))
                date = _LINE_DATE.search(line.text, 0, start)
                self._line_date, found = date[1] if date else None, True
                text = line.text[start:]
                if text.endswith("\n"):
                    # A terminal's capture may add colour codes.
                    text = text[: text.rfind("}") + 1] + "\n"
                yield line._replace(text=text)
        if not found:
            raise unknown_form(
                first, "this is no JSON object, TraceLab header or request log in JSON"
            )

    def add(self, line: Line, event: _LogEvent) -> None:
        time_s, finished = self._seconds(line, event), event.event == "request.finished"
        for prompt in self._prompts(line, event):
            if finished:
                self._finish(prompt, event.out, time_s)
            elif not prompt.tokens:
                self._warnings["have no text or ids, and are left out"] += 1
            else:
                request = self._start(prompt, time_s)
                if prompt.samples > 1:
                    self._replaced.add(id(request))
                if prompt.rid is not None:
                    self._unfinished[prompt.rid] = request

    def trace(self) -> Trace:
        raw = self._raw
        if self._warnings and not raw.requests:
            raise ValueError(f"{raw.name} has no prompts. Log with {LOG_FLAGS}.")
        if self._answered:
            raw.requests = [d for d in raw.requests if id(d) not in self._replaced]
        if unanswered := len(raw.requests) - self._answered:
            self._warnings["never finish, and count with no answer"] = unanswered
        for warning, count in self._warnings.items():
            logger.warning("%s: requests that %s: %d.", raw.name, warning, count)
        return build_trace(raw, self._options.hashed_tokens, self._options, "s")

    def _start(self, prompt: _Prompt, time_s: float | None) -> RawRequest:
        request = RawRequest(time_s, len(prompt.tokens), 0, self._blocks(prompt, []))
        request.priority, numbers = prompt.priority, self._namespaces
        if any(prompt.namespace):
            request.namespace = numbers.setdefault(prompt.namespace, len(numbers) + 1)
        return self._raw.add(request)

    def _finish(self, prompt: _Prompt, out: _Output, time_s: float | None) -> None:
        meta, answer = out.meta_info, out.output_ids or []
        request = self._unfinished.pop(prompt.rid or "", None)
        if request is None:
            if not prompt.tokens:
                return
            request = self._start(prompt, time_s and time_s - meta.e2e_latency)
        self._answered += 1
        self._replaced.discard(id(request))
        request.output_length = meta.completion_tokens or len(answer)
        if meta.prompt_tokens and meta.prompt_tokens != request.input_length:
            request.input_length = meta.prompt_tokens
            self._warnings[
                "had another length on the server (media, sessions or another "
                "tokenizer), and may share shorter prefixes here than they did there"
            ] += 1
        # A streamed request may log only its last chunk.
        elif (
            prompt.tokens
            and len(answer) == request.output_length
            and "..." not in answer
        ):
            self._raw.set_blocks(request, self._blocks(prompt, answer))

    def _blocks(self, prompt: _Prompt, answer: list) -> np.ndarray:
        words = as_words(prompt.tokens + answer)
        contents = hash_groups(words, self._options.hashed_tokens)
        return self._raw.ids.chain(contents, prompt.namespace)

    def _prompts(self, line: Line, event: _LogEvent) -> Iterator[_Prompt]:
        obj = event.obj
        given = obj.input_ids or obj.text or ""
        is_batch = isinstance(given[0] if obj.input_ids else given, list)
        batch: Sequence[object] = given if is_batch else [given]
        for index, one in enumerate(batch):
            rid = _batch_item(event.rid or obj.rid, index)
            if rid and rid.startswith(_HEALTH_CHECK):
                continue
            if _is_shortened(one):
                raise ValueError(
                    f"{line}: the prompt is shortened. Log with {LOG_FLAGS}."
                )
            if isinstance(one, str):
                one = self._options.tokenize(one, True) if one else []
            try:
                tokens = msgspec.convert(one, list[int], strict=False)
                sampling = _batch_item(obj.sampling_params, index) or {}
                samples = msgspec.convert(sampling.get("n") or 1, int, strict=False)
            except msgspec.ValidationError as error:
                raise ValueError(f"{line}: bad input_ids or n: {error}.") from None
            keys = (obj.cache_salt, obj.extra_key, obj.lora_path)
            namespace = tuple(_batch_item(key, index) or None for key in keys)
            yield _Prompt(rid, tokens, namespace, obj.priority, samples)

    def _seconds(self, line: Line, event: _LogEvent) -> float | None:
        if (text := event.timestamp or self._line_date) is None:
            return None
        try:
            date = datetime.fromisoformat(text)
        except ValueError:
            raise ValueError(f"{line}: the timestamp is not an ISO date.") from None
        # The server's time zone is unknown, and the local zone must not matter.
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()


def _batch_item(field: list[_T] | list[_T | None] | _T | None, index: int) -> _T | None:
    """Returns one request's value of a field that a batch may share."""
    if not isinstance(field, list):
        return field
    return field[index] if index < len(field) else None


def _is_shortened(prompt: object) -> bool:
    middle = "..." if isinstance(prompt, str) else ["..."]
    return (
        isinstance(prompt, str | list)
        and prompt[_KEPT_AT_LEVEL_2:-_KEPT_AT_LEVEL_2] == middle
    )
