"""Others' forms: Bailian, LMCache, SGLang's log and kv-cache-tester."""

import functools
import json
from collections import Counter

import agent_trace
import numpy as np
import pytest
from support.commands import command
from support.trace_files import read, row, words

from sglang_mla_eviction.tools.simulate.sessions import trees_of, waits_of
from sglang_mla_eviction.tools.traces import kv_cache_tester
from sglang_mla_eviction.tools.traces.conversations import with_sessions
from sglang_mla_eviction.tools.traces.forms import read_trace
from sglang_mla_eviction.tools.traces.tokenizer import tokenize


def test_bailian_ids_are_chained_and_its_seconds_converted(save):
    ids = [[7, 8], [9, 8], [7, 9]]
    path = save([row(ids[t], 32, chat_id=1, timestamp=t) for t in range(3)])
    assert read(path) == [
        (0, 32, 5, [0, 1]),
        (1000, 32, 5, [2, 3]),
        (2000, 32, 5, [0, 4]),
    ]


@pytest.fixture
def text(tiny_model):
    return {"tokenize": functools.partial(tokenize, str(tiny_model)), "page_size": 16}


def test_lmcache_text_is_tokenized(save, text, tmp_path):
    def call(seconds, prompt, answer, session_id):
        when = {"timestamp": 1740787200000000 + seconds * 10**6}
        texts = {"input": words(prompt), "output": words(answer)}
        return when | texts | {"session_id": session_id}

    first = call(0, range(10, 34), range(34, 44), "a")
    save([call(7, range(10, 60), [], "a"), first], "agent/a.jsonl")
    save([call(3, [*range(10, 26), *range(70, 86)], [9], "b")], "agent/b.jsonl")
    assert read(tmp_path / "agent", **text) == [
        (0, 24, 10, [0, 1]),
        (3000, 32, 1, [0, 2]),
        (7000, 50, 0, [0, 1, 3]),
    ]


def test_text_needs_a_tokenizer(save, capsys, tmp_path):
    path = save([{"input": "a", "output": "b"}])
    words = ["replay", path, "--model-path", tmp_path, "--pool-tokens", 64]
    status, error = command(capsys, *words)
    assert status == 2 and "--tokenizer-path" in error


def event(second, rid, out=None, **obj):
    kind = "request.finished" if out else "request.received"
    date = f"2026-03-01T10:00:{second:02}"
    fields = {"timestamp": date, "event": kind, "rid": rid, "obj": obj}
    fields |= {"out": out} if out else {}
    return f"[{date.replace('T', ' ')}] {json.dumps(fields)}\n"


def answer(ids, **meta):
    return {"output_ids": ids, "meta_info": {"completion_tokens": len(ids), **meta}}


def test_a_request_log_is_read_among_other_output(save, text, notes):
    first, second = [*range(10, 34)], [*range(10, 50)]
    log = [
        "[2026-03-01 10:00:00] server_args={'port': 1}\n",
        event(1, "a", input_ids=first),
        event(2, "HEALTH_CHECK_1", input_ids=[0]),
        event(2, "began-earlier", answer([7], e2e_latency=2), input_ids=[7]),
        event(3, "a", answer([*range(34, 44)]), input_ids=first),
        event(4, ["b", "c"], text=[words(second)] * 2, cache_salt=[None, "salt"]),
        event(5, "c", answer([7]), text=words(second), cache_salt="salt"),
        event(6, "d", input_ids=first)[:-30],
    ]
    assert read(save("".join(log), "server.log"), **text) == [
        (0, 1, 1, []),
        (1000, 24, 10, [0, 1]),
        (4000, 40, 0, [0, 1]),
        (4000, 40, 1, [2, 3]),
    ]
    cut, unanswered = notes()
    assert (
        "cut short" in cut and "never finish, and count with no answer: 1" in unanswered
    )


@pytest.mark.parametrize(
    "line",
    [
        event(1, "a", input_ids=["5"] * 64),
        event(1, ["a"], input_ids=[[5] * 64]),
        "sglang-1 | \x1b[32m" + event(1, "a", input_ids=[5] * 64)[:-1] + "\x1b[0m\r\n",
        event(1, "a", input_ids=[5] * 64).partition("] ")[2],
    ],
    ids=["strings", "batch", "captured", "bare"],
)
def test_a_log_as_users_save_it_reads_like_a_clean_one(save, line):
    assert read(save(line)) == [(0, 64, 0, [0])]


def test_a_log_has_namespaces_and_priorities(save):
    fields = [{}, {"cache_salt": "a", "priority": 0}, {"lora_path": "a"}]
    fields += [{"cache_salt": "a", "priority": -2}]
    log = "".join(event(n, str(n), input_ids=[5], **f) for n, f in enumerate(fields))
    found = [(r.namespace, r.priority) for r in read_trace(save(log)).requests]
    assert found == [(0, None), (1, 0), (2, None), (1, -2)]


def test_a_log_of_arrivals_alone_goes_by_the_lines_dates(save):
    fields = json.dumps({"event": "request.received", "obj": {"input_ids": [5] * 64}})
    log = "".join(f"[2026-03-01 10:00:0{second}] {fields}\n" for second in (1, 3))
    assert read(save(log)) == [(0, 64, 0, [0]), (2000, 64, 0, [0])]


@pytest.mark.parametrize(
    "line",
    [
        event(0, "a"),
        event(0, "a", input_ids=[1] * 1024 + ["..."] + [1] * 1024),
        event(0, "a", text="x" * 1024 + "..." + "x" * 1024),
        "[2026-03-01 10:00:00] Receive: obj=GenerateReqInput(rid='a')\n",
    ],
    ids=["level 1", "level 2 ids", "level 2 text", "text format"],
)
def test_a_log_without_whole_prompts_names_the_flags(save, line):
    with pytest.raises(ValueError, match="level 3 --log-requests-format json"):
        read(save(line))


def conversation(*calls, scope="local"):
    requests = [
        {"t": t, "in": 64 * len(ids), "out": 5, "hash_ids": ids, "think_time": 2}
        for t, ids in calls
    ]
    requests.append({"t": 1, "in": 0, "out": 0})
    fields = {"block_size": 64, "hash_id_scope": scope, "requests": requests}
    return json.dumps(fields, indent=1)


@pytest.mark.parametrize("scope, other", [("local", [3, 4]), ("global", [0, 1])])
def test_kv_cache_testers_folder_is_one_trace(save, notes, scope, other):
    first = save(conversation((0, [1, 2]), (9, [1, 2, 3]), scope=scope), "kv/1.json")
    save(conversation((0, [1, 2]), scope=scope), "kv/2.json")
    save("Notes", "kv/cache_hit_rates.txt")
    early, late = kv_cache_tester.starts_s(2)
    own = [(0, 128, 5, [0, 1]), (9000, 192, 5, [0, 1, 2])]
    assert read(first.parent) == [
        *own,
        (round(1000 * (late - early), 3), 128, 5, other),
    ]
    assert "left out: 2" in notes()[0]
    assert read(first) == own
    turns = [(r.session, r.delay_ms) for r in read_trace(first.parent).requests]
    assert turns == [(0, None), (0, 2000), (1, None)]


def test_kv_cache_testers_blocks_can_be_merged(save, monkeypatch):
    calls = (0, [*range(9)]), (1, [*range(16)]), (2, [*range(7), 99])
    path = save(conversation(*calls), "1.json")
    merged = read(path, block_size=512)
    assert [request[3] for request in merged] == [[0, 1], [0, 2], [3]]
    monkeypatch.setattr(kv_cache_tester, "_LARGE_BYTES", 100)
    assert read(path) == merged
    with pytest.raises(ValueError, match="cannot be merged"):
        read(path, block_size=100)


def test_the_agent_trace_is_an_hour_of_what_fits_the_context(save):
    too_long = np.arange(2048).tolist()
    save(conversation((0, [1]), (5, [1, 2]), (6, too_long), (7, [1])), "kv/1.json")
    folder = save(conversation((0, [1]), (3600, [1, 2])), "kv/2.json").parent
    rows = [(r["timestamp"], r["input_length"]) for r in agent_trace.rows(folder)]
    assert rows == [(483_711, 64), (488_711, 128), (3_050_761, 64)]


@pytest.mark.parametrize(
    "limits, sizes",
    [((200, 9), [3]), ((200, 2), [2]), ((200, 2, 300), [2, 1]), ((200, 9, 1), [1] * 3)],
)
def test_the_closed_loops_are_cut_into_sessions_by_their_limits(save, limits, sizes):
    calls = [(t, [*range(t + 1)]) for t in range(5)]
    folder = save(conversation(*calls), "kv/1.json").parent
    rows = list(agent_trace.closed_loop_rows(folder, agent_trace.Limits(*limits)))
    sessions = Counter(row["session_id"] for row in rows)
    assert list(sessions.values()) == sizes
    assert len(read(save(rows), turns="whole")) == sum(sizes)


@pytest.mark.parametrize("inner_s", [(11, 14), (1, 4)], ids=["absolute", "relative"])
def test_agentxs_lines_have_sub_agents_beside_their_parent(save, inner_s):
    def call(t, *ids):
        return {"t": t, "type": "n", "in": 64 * len(ids), "out": 5, "hash_ids": ids}

    helper = [call(inner_s[0], 1, 7), call(inner_s[1], 1, 7, 8)]
    calls = [call(0, 1, 2), {"t": 10, "type": "subagent", "requests": helper}]
    line = {
        "block_size": 64,
        "requests": [*calls, call(12, 1, 2, 3), call(20, 1, 2, 3, 4)],
    }
    path = save([line, line], "corpus.jsonl")
    assert read(path)[:5] == [
        (0, 128, 5, [0, 1]),
        (11_000, 128, 5, [0, 2]),
        (12_000, 192, 5, [0, 1, 3]),
        (14_000, 192, 5, [0, 2, 4]),
        (20_000, 256, 5, [0, 1, 3, 5]),
    ]
    requests = read_trace(path).requests
    assert trees_of(requests) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
    assert waits_of(requests[:5]) == [[], [0], [0], [1], [2, 3]]
    assert not set(requests[0].blocks) & set(requests[5].blocks)


def test_a_row_with_no_output_length_has_no_answer(save, notes):
    row = {"block_size": 64, "hash_ids": [1, 2], "input_length": 128}
    assert [request[1:] for request in read(save([row, row]))] == [(128, 0, [0, 1])] * 2
    assert sum("no `output_length`" in note for note in notes()) == 1


@pytest.mark.parametrize("took_ms, delay_ms", [(4000, 6000), (None, 9900)])
def test_sessions_are_recovered_from_a_recording(save, took_ms, delay_ms):
    server = {"server": {"pool_tokens": 9999, "page_size": 64}, "block_size": 512}
    system = [*range(100, 104)]
    prompts = [[1], [2], [1, 3], [2, 4], [1, 5], [1, 3, 6]]
    rows = [
        row(system + own, timestamp=5000 * n, duration_ms=took_ms, **server)
        for n, own in enumerate(prompts)
    ]
    requests = with_sessions(read_trace(save(rows))).requests
    assert [request.session for request in requests] == [0, 1, 0, 1, 4, 0]
    assert [request.delay_ms for request in requests[:3]] == [None, None, delay_ms]


def test_a_recording_of_a_server_with_storage_comes_with_a_warning(save, notes):
    server = {"pool_tokens": 9999, "page_size": 64, "has_storage": True}
    read(save([row([1], timestamp=0, block_size=512, server=server)]))
    assert "with a storage backend" in notes()[0]
