"""Checks that the flag leaves a model's outputs alone."""

from __future__ import annotations

import contextlib
import hashlib
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Protocol

import msgspec
import requests
from tqdm import tqdm

from ..config import CONFIG_FLAG, FLAG
from .reports import JSON_VERSION, Json

# Ordinary tokens in any vocabulary, so that no tokenizer is needed.
_TOKENS = range(100, 2000)
_BATCH = 8
_TOP_LOGPROBS = 5
# An Engine's pool without --max-total-tokens. A small pool fills quickly.
_ENGINE_POOL_TOKENS = 16384


class Answer(msgspec.Struct):
    kind: str
    tokens: list[int]
    # At each step, the log-probabilities of the likeliest tokens.
    top_logprobs: list[dict[int, float]]


class Side(msgspec.Struct, kw_only=True):
    """One server's cache statistics."""

    model: str
    sglang_version: str
    # What /server_info says of our cache, after the run. None without the flag.
    mla_eviction: Json | None
    pool_tokens: int
    prompt_tokens: int
    cached_tokens: int
    # Tokens that were cached after their first use, and gone at their second.
    evicted_tokens: int


class Run(msgspec.Struct, kw_only=True):
    version: Annotated[int, msgspec.Meta(ge=JSON_VERSION, le=JSON_VERSION)] = (
        JSON_VERSION
    )
    # A digest of the prompts and the answer length.
    digest: str
    side: Side
    answers: list[Answer]


class Server(Protocol):
    """The two methods of `sglang.Engine` that a run needs."""

    def get_server_info(self) -> Json: ...

    def generate(self, **body: object) -> list[Json]: ...


class HttpServer:
    """A Server that is reached over HTTP."""

    def __init__(self, url: str, api_key: str | None):
        self._url, self._session = url.rstrip("/"), requests.Session()
        if api_key:
            self._session.headers["Authorization"] = f"Bearer {api_key}"

    def get_server_info(self) -> Json:
        return self._call("GET", "/server_info", None).json()

    def generate(self, **body: object) -> list[Json]:
        return self._call("POST", "/generate", body).json()

    def _call(self, method: str, route: str, body: object) -> requests.Response:
        reply = self._session.request(
            method, self._url + route, json=body, timeout=1800
        )
        if not reply.ok:
            raise ValueError(
                f"{reply.url} answered {reply.status_code}: {reply.text[:300]}"
            )
        return reply


@contextlib.contextmanager
def start_engine(
    flags: Sequence[str], patched: bool, config: str | None
) -> Iterator[Server]:
    import sglang
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    defaults = [f"--max-total-tokens={_ENGINE_POOL_TOKENS}", "--log-level=warning"]
    ours = [FLAG, *([CONFIG_FLAG, config] if config else [])] if patched else []
    engine = sglang.Engine(server_args=prepare_server_args([*defaults, *flags, *ours]))
    try:
        yield engine
    finally:
        engine.shutdown()


def make_prompts(pool_tokens: int, count: int | None) -> list[tuple[str, list[int]]]:
    """Draws prompts, by default until their distinct tokens fill the pool twice.

    A shared prompt ends on a cue that a trained model completes from the shared part,
    so that its answer depends on cached tokens.
    """
    draw, length = random.Random(0), min(1024, pool_tokens // 16)

    def words(count: int) -> list[int]:
        return draw.choices(_TOKENS, k=count)

    prompts: list[tuple[str, list[int]]] = []
    while len(prompts) < (count or 3 * (pool_tokens // length)):
        document, examples = words(length), [words(4) for _ in range(length // 5 + 1)]
        shots = [token for example in examples for token in (*example, _TOKENS[0])]
        for _ in range(2):
            cue = draw.randrange(length // 2)
            prompts.append(
                ("shared-prefix", document + words(8) + document[cue : cue + 8])
            )
            prompts.append(("few-shot", shots + draw.choice(examples)[:2]))
            prompts.append(("unique", words(length)))
    return prompts[:count]


def run(server: Server, label: str, new_tokens: int, count: int | None) -> Run:
    """Sends each prompt twice. The second pass goes in reverse order, so that it finds
    both cached and evicted prompts."""
    info = server.get_server_info()
    # DCP multiplies the tree's page size. The reported pool size is already multiplied.
    pool, page = info["max_total_num_tokens"], info["page_size"] * info["dcp_size"]
    prompts = make_prompts(pool * len(info["internal_states"]), count)
    traffic = prompts + prompts[::-1]
    greedy = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    replies = []
    for start in tqdm(
        range(0, len(traffic), _BATCH), label, unit="batch", disable=None
    ):
        replies += server.generate(
            input_ids=[prompt for _, prompt in traffic[start : start + _BATCH]],
            sampling_params=greedy,
            return_logprob=True,
            top_logprobs_num=_TOP_LOGPROBS,
        )

    answers, cached, evicted = [], 0, 0
    for index, ((kind, prompt), reply) in enumerate(zip(traffic, replies, strict=True)):
        meta = reply["meta_info"]
        # A corrupt cache can give NaN, which a saved run could not hold.
        top = [
            {token: p for p, token, _ in step if p is not None and math.isfinite(p)}
            for step in meta["output_top_logprobs"]
        ]
        answers.append(Answer(kind, reply["output_ids"], top))
        cached += meta["cached_tokens"]
        # After the batch in which the second pass starts, every prompt is a repeat.
        if index >= len(prompts) + _BATCH:
            details = meta.get("cached_tokens_details") or {}
            on_device = details.get("device", meta["cached_tokens"])
            evicted += max(0, (len(prompt) - 2) // page * page - on_device)

    states = [
        state.get("mla_eviction")
        for state in server.get_server_info()["internal_states"]
    ]
    side = Side(
        model=info["model_path"],
        sglang_version=info["version"],
        mla_eviction=min(states, key=lambda state: bool(state and state["active"])),
        pool_tokens=pool,
        prompt_tokens=sum(len(prompt) for _, prompt in traffic),
        cached_tokens=cached,
        evicted_tokens=evicted,
    )
    digest = hashlib.sha256(msgspec.json.encode([traffic, new_tokens])).hexdigest()
    return Run(digest=digest, side=side, answers=answers)


def load_run(path: Path) -> Run:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=Run)
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise ValueError(
            f"Cannot read {path}: {error}. Run --mode {path.stem} first."
        ) from None


def compare(baseline: Run, patched: Run, tie_margin: float) -> Json:
    if baseline.digest != patched.digest:
        raise ValueError(
            "The runs sent different requests. Give both servers the same "
            "--max-total-tokens, and both runs the same options."
        )
    differences = [
        {"request": index, **difference}
        for index, pair in enumerate(
            zip(baseline.answers, patched.answers, strict=True)
        )
        if (difference := _first_difference(*pair, tie_margin))
    ]
    mismatches = sum(not difference["near_tie"] for difference in differences)
    ours, stock = patched.side.mla_eviction, baseline.side.mla_eviction
    checks = {
        f"{mismatches} outputs differ by more than a near tie.": mismatches,
        "The patched side was not evicting with MLARadixCache's policy.": not (
            ours and ours["active"]
        ),
        "The baseline was running the policy too.": stock and stock["active"],
        "Nothing was evicted, so nothing is proved.": not patched.side.evicted_tokens,
        "Nothing hit the cache, so nothing is proved.": not patched.side.cached_tokens,
    }
    failures = [message for message, failed in checks.items() if failed]
    return {
        "version": JSON_VERSION,
        "passed": not failures,
        "failures": failures,
        "requests": len(baseline.answers),
        "identical": len(baseline.answers) - len(differences),
        "near_ties": len(differences) - mismatches,
        "mismatches": mismatches,
        "tie_margin": tie_margin,
        "latent": ours and ours["latent"],
        "baseline": msgspec.to_builtins(baseline.side),
        "patched": msgspec.to_builtins(patched.side),
        "differences": differences,
    }


def _first_difference(a: Answer, b: Answer, tie_margin: float) -> Json | None:
    """Describes the first token at which two answers differ. Later tokens have
    different contexts, so they are not compared."""
    if a.tokens == b.tokens:
        return None
    pairs = list(zip(a.tokens, b.tokens, strict=False))
    step = next((i for i, (x, y) in enumerate(pairs) if x != y), len(pairs))
    gap = None
    if step < len(pairs):
        (x, y), tops = pairs[step], (a.top_logprobs[step], b.top_logprobs[step])
        # Rounding can swap only tokens that both sides rate almost equally. Corruption
        # has no such limit.
        if all(x in top and y in top for top in tops):
            gap = max(abs(top[x] - top[y]) for top in tops)
    near_tie = gap is not None and gap < tie_margin
    return {"kind": a.kind, "step": step, "logprob_gap": gap, "near_tie": near_tie}
