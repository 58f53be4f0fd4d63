"""Loads for timing a real server: agents that never stop, and streamed chat."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from . import agents

SESSION_TURNS, MEAN_PAUSE_S = (10, 30), 0.4


class Turn(NamedTuple):
    agent: int
    # From the start of the run.
    sent_s: float
    reply: agents.Reply


def run_agents(server, count, context_tokens, answer_tokens, ramp_s, end_s, seed):
    """Agents join over `ramp_s`, and start one session after another until `end_s`.
    Returns once their last turns have been answered."""
    server.flush_cache()
    start = time.perf_counter()

    def replies(draw):
        while True:
            tokens = round(context_tokens * draw.uniform(0.5, 1.5))
            session = agents.session(server, draw, tokens, answer_tokens)
            yield from itertools.islice(session, draw.randint(*SESSION_TURNS))

    def agent(number):
        time.sleep(ramp_s * number / count)
        # Apart, so that a seed's requests do not depend on when the run ends.
        own, pauses = (random.Random(f"{seed}/{number}/{use}") for use in "tp")
        turns, pending = [], replies(own)
        while (sent_s := time.perf_counter() - start) < end_s:
            turns.append(Turn(number, sent_s, next(pending)))
            time.sleep(pauses.expovariate(1 / MEAN_PAUSE_S))
        return turns

    with ThreadPoolExecutor(count) as threads:
        return [turn for turns in threads.map(agent, range(count)) for turn in turns]


def agent_figures(turns, count, start_s, end_s) -> dict[str, str]:
    """Of the turns that ended between those times. The longest wait also counts those
    that had not, up to `end_s`, since it would otherwise miss an unserved agent."""
    done = [t for t in turns if start_s <= t.sent_s + t.reply.seconds <= end_s]
    if not done:
        raise ValueError("No turn ended in the measured time. Raise --duration.")
    replies = [turn.reply for turn in done]
    figures = agents.figures(
        [reply.first_token_s for reply in replies],
        end_s - start_s,
        sum(reply.cached_tokens for reply in replies),
        sum(reply.prompt_tokens for reply in replies),
    )
    longest_s = max(
        min(turn.reply.first_token_s, end_s - turn.sent_s)
        for turn in turns
        if turn.sent_s + turn.reply.seconds >= start_s
    )
    return figures | {
        "First token, s: longest": f"{longest_s:.3f}",
        "Agents with no turn": str(count - len({turn.agent for turn in done})),
    }


def chat_tokens_per_s(server, clients, rounds, prompt_tokens, answer_tokens, seed):
    """The output rate, on prompts that share nothing. The words are those of the
    generated models."""

    def client(number):
        draw = random.Random(f"{seed}/{number}")
        for _ in range(rounds):
            length = draw.randint(prompt_tokens // 5, prompt_tokens * 9 // 5)
            text = " ".join(f"w{n}" for n in draw.choices(agents.TOKEN_IDS, k=length))
            body = {
                "model": "generated",
                "messages": [{"role": "user", "content": text}],
                "temperature": 0,
                "max_tokens": answer_tokens,
                "ignore_eos": True,
                "stream": True,
            }
            # Not parsed, so that the client is not the limit.
            stream = server.post("/v1/chat/completions", body).content
            if b'"finish_reason":"length"' not in stream:
                raise RuntimeError(f"A chat ended early: {stream[-500:]}")

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(client, range(clients)))
    return clients * rounds * answer_tokens / (time.perf_counter() - start)
