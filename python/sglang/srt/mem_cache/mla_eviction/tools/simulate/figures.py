"""Works out a run's latencies and throughput from its timeline."""

from __future__ import annotations

import msgspec
import numpy as np

from ...model.cost import PrefillCost
from ..prompt_figures import by_prompt_length, prefill_flops
from .hardware import NODE_GPUS
from .timeline import Timeline


class Figures(msgspec.Struct, kw_only=True):
    """The figures of the served requests. Times count from a request's first try.

    TTFT also includes the requests that had no first token when the run ended.
    """

    requests: int
    flops_saved_pct: float
    turn_s: float
    first_token_s: float
    first_token_median_s: float
    first_token_p99_s: float
    first_token_max_s: float


class Summary(Figures, kw_only=True):
    # Requests aborted by SGLang, as with --max-queued-requests, or by a client. The
    # latency and throughput figures exclude them.
    aborted: int
    turns_per_min: float
    by_prompt_length: dict[str, Figures]
    # Counts prompt tokens, cached or not, and answer tokens.
    tokens_per_s_per_gpu: float
    output_tokens_per_s_per_gpu: float
    hit_pct: float
    # The mean over requests. None if no answer has two tokens.
    inter_token_ms: float | None
    # Sessions that their clients abandoned. A broken session is a failed session that
    # had at least one turn served.
    failed_sessions: int
    broken_sessions: int
    unserved_clients: int


def ttft_s(timeline: Timeline) -> np.ndarray:
    """Returns each turn's TTFT, or its wait so far. A turn gets NaN if it was not sent,
    was aborted, or had its first token in the warm-up."""
    # fmin ignores the NaN of a first token that has not come yet.
    until_s = np.fmin(timeline.first_token_s, timeline.now_s)
    counts = (until_s >= timeline.start_s) & ~timeline.aborted
    return np.where(counts, until_s - timeline.sent_s, np.nan)


def _inter_token_s(timeline: Timeline) -> np.ndarray:
    """Returns the TPOT of the measured turns that had more than one token."""
    rows = ended_in_time(timeline) & (timeline.answer_tokens > 1)
    decoding_s = timeline.ended_s - timeline.first_token_s
    return decoding_s[rows] / (timeline.answer_tokens[rows] - 1)


def aborts(timeline: Timeline) -> np.ndarray:
    """Marks the turns that were aborted after the warm-up."""
    return timeline.aborted & (timeline.ended_s >= timeline.start_s)


def unserved_clients(timeline: Timeline) -> int:
    """Counts the clients that got no token in the measured period, although they had a
    request aborted or waited for at least half of that period."""
    ended_earlier = timeline.ended_s < timeline.start_s
    got_token = (timeline.first_token_s <= timeline.now_s) & ~ended_earlier
    half_s = (timeline.now_s - timeline.start_s) / 2
    asked = aborts(timeline) | (ttft_s(timeline) >= half_s)
    return sum(
        bool(asked[turns].any() and not got_token[turns].any())
        for turns in timeline.turns_by_client()
    )


def ended_in_time(timeline: Timeline) -> np.ndarray:
    """Marks the turns that completed during the measured period."""
    ended_s = timeline.ended_s
    return (
        (timeline.start_s <= ended_s) & (ended_s <= timeline.now_s) & ~timeline.aborted
    )


def summarize(timeline: Timeline, cost: PrefillCost, gpus: int = NODE_GPUS) -> Summary:
    served, prompts = ended_in_time(timeline), timeline.prompt_tokens
    if not served.any():
        raise ValueError(
            "With these flags SGLang aborts every request."
            if timeline.aborted.any()
            else "No request ended in the time measured. Raise --duration."
        )
    whole_flops = prefill_flops(cost, prompts)
    all_ttft_s = ttft_s(timeline)

    def figures(rows: np.ndarray) -> Figures:
        waits, rows = all_ttft_s[rows & ~np.isnan(all_ttft_s)], rows & served
        if not len(waits):
            waits = (timeline.first_token_s - timeline.sent_s)[rows]
        redone = timeline.prefill_flops[rows].sum() / whole_flops[rows].sum()
        return Figures(
            requests=int(rows.sum()),
            flops_saved_pct=float(100 * (1 - redone)),
            turn_s=float((timeline.ended_s - timeline.sent_s)[rows].mean()),
            first_token_s=float(waits.mean()),
            first_token_median_s=float(np.median(waits)),
            first_token_p99_s=float(np.percentile(waits, 99)),
            first_token_max_s=float(waits.max()),
        )

    seconds = timeline.now_s - max(np.nanmin(timeline.sent_s), timeline.start_s)
    prompt_tokens = int(timeline.prompt_tokens[served].sum())
    answer_tokens = int(timeline.answer_tokens[served].sum())
    gaps_s = _inter_token_s(timeline)
    return Summary(
        **msgspec.structs.asdict(figures(np.ones_like(served))),
        aborted=int(timeline.aborted.sum()),
        turns_per_min=float(60 * served.sum() / seconds),
        by_prompt_length={
            name: figures(mask)
            for name, mask in by_prompt_length(prompts).items()
            if (served & mask).any()
        },
        tokens_per_s_per_gpu=float((prompt_tokens + answer_tokens) / seconds / gpus),
        output_tokens_per_s_per_gpu=float(answer_tokens / seconds / gpus),
        hit_pct=float(100 * timeline.hit_tokens[served].sum() / prompt_tokens),
        inter_token_ms=float(1e3 * gaps_s.mean()) if len(gaps_s) else None,
        failed_sessions=len(timeline.failed_sessions),
        broken_sessions=sum(timeline.failed_sessions),
        unserved_clients=unserved_clients(timeline),
    )
