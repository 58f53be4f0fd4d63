"""TraceLab's forms: its replay table, its export and its data set."""

import pytest
from support.trace_files import read

from sglang_mla_eviction.tools.traces import tracelab
from sglang_mla_eviction.tools.traces.forms import read_trace
from sglang_mla_eviction.tools.traces.reading import ReadOptions

TRACELAB = (
    "session_id,arrival_time,round_idx,prefix_len,input_len,output_len,"
    "tool_wait_after_ms\ns,0,0,0,2000,100,300\ns,0,1,2100,400,50,0\n"
)


def test_tracelabs_rounds_repeat_their_prefixes(save):
    path = save(TRACELAB + "s,0,2,1000,1,1,0\n", "sessions.csv")
    trace = read_trace(path, ReadOptions(block_size=1))
    turns = [(r.input_length, r.output_length, r.delay_ms) for r in trace.requests]
    assert turns == [(2000, 100, None), (2500, 50, 300), (1001, 1, 0)]
    first, second, third = (set(request.blocks) for request in trace.requests)
    assert (len(first & second), len(second & third)) == (2100, 1000)


@pytest.mark.parametrize(
    "text, cause",
    [
        (TRACELAB.replace("2100", '"2,100"'), "line 3: .*prefix_len"),
        (TRACELAB.replace("2100", "2,100"), "line 3: it has 8 cells"),
        (TRACELAB.replace("s,0,1", "s,0,0"), "line 3: .*round 0 before"),
        (TRACELAB.replace("output_len", "out"), "line 1: .*column `output_len`"),
        (TRACELAB.replace("session_id", "chat"), "line 1: .*`session_id` or `id`"),
        (TRACELAB.replace("arrival_time", "input_len"), "line 1: two columns"),
        (TRACELAB.replace("2000", "2.000"), "line 2: `input_len` is 2.000.*thousands"),
        (TRACELAB.replace(",", ";").replace("300", "0,3"), "line 2: .*'0,3'.*a point"),
        (TRACELAB * 2, "line 4: the header is repeated"),
        ("t,0,0,0,5,5,0\n" + TRACELAB, "line 1: .*above the header"),
    ],
)
def test_a_bad_tracelab_row_is_named(save, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(save(text, "sessions.csv"))


def test_a_tracelab_session_that_begins_midway_is_named(save, notes):
    assert len(read(save(TRACELAB + "late,0,7,900,400,150,300\n", "s.csv"))) == 3
    assert sum("such as 'late'" in note for note in notes()) == 1


EXPORT = (
    "id,input_len,output_len,arrival_time,round_idx,tool_wait_after_ms,prefix_len\n"
    "0,2000,100,0.000000,0,300.000000,0\n"
    "0,400,50,0.000000,1,0.000000,2100\n"
    "1,700,10,1500.250000,0,0.000000,0\n"
)


def turns_of(path):
    """Each request's arrival, prompt, delay, and tokens that an earlier one had."""
    turns, seen = [], set()
    for r in read_trace(path, ReadOptions(block_size=1)).requests:
        turns.append(
            (r.arrival_ms, r.input_length, r.delay_ms, len(seen & {*r.blocks}))
        )
        seen.update(r.blocks)
    return turns


@pytest.mark.parametrize(
    "text",
    [
        EXPORT,
        EXPORT.replace(",", "\t"),
        EXPORT.replace(",", ";"),
        EXPORT.replace(",", " | "),
        "\ufeffsep=;\r\n" + EXPORT.replace(",", ";").replace("\n", "\r\n"),
        "Rounds by prefix_len [March],,\n\nExported,2026\n,,\n" + EXPORT + ",,,,,,\n",
        EXPORT.replace("tool_wait_after_ms", '"Tool wait after ms"'),
        EXPORT.replace("\n", ",\n", 1),
        EXPORT.replace("id,", "session_id,", 1).replace("\n", ",id\n"),
    ],
    ids=range(9),
)
def test_tracelabs_export_as_users_save_it(save, notes, text):
    assert turns_of(save(text, "export.csv")) == [
        (0, 2000, None, 0),
        (1500.25, 700, None, 0),
        (2300, 2500, 300, 2100),
    ]
    assert not notes()


@pytest.mark.parametrize("column", ["id", "session_id"])
@pytest.mark.parametrize("at", [1, 4], ids=["first", "last"])
@pytest.mark.parametrize(
    "totals",
    [
        "Total,3100,160,1500.25,1,300,2100",
        "0 Subtotal,2400,150,0,1,300,2100",
        "Average,1033,53,500,0,100,700",
        "Gesamt,3100,160,0,0,0,0",
        "Gesamt,3100,160,,,,",
        ",3100,160,1500.25,1,300,2100",
        "1,3100,160,1500.25,1,300,2100",
        "Total,3100",
    ],
)
def test_a_row_of_totals_is_refused(save, column, at, totals):
    rows = EXPORT.replace("id", column, 1).splitlines()
    rows.insert(at, totals)
    with pytest.raises(ValueError, match=f"line {at + 1}: .*totals"):
        read(save("\n".join(rows), "export.csv"))


def test_a_word_among_an_exports_ids_is_no_session(save):
    text = EXPORT + "Mittelwert,1033,53,500,0,100,700\n"
    with pytest.raises(ValueError, match="line 5: `id` is 'Mittelwert'"):
        read(save(text, "export.csv"))
    assert len(read(save(text.replace("id", "session_id", 1), "export.csv"))) == 4


def test_a_round_as_long_as_those_before_it_is_no_total(save):
    rows = "s,0,0,0,100,10,0\ns,0,1,110,100,10,0\ns,0,2,220,200,20,0\n"
    path = save(TRACELAB.splitlines(True)[0] + rows, "s.csv")
    assert [request[1] for request in read(path)] == [100, 210, 420]


def agent_round(index, prefix, new, *events, session="a", tools_ms=()):
    """Each event is a type and its second."""
    return {
        "session_id": session,
        "round_index": index,
        "prefix_tokens": prefix,
        "newly_append_tokens": new,
        "output_tokens": 100,
        "timing_events": [
            {"event_type": kind, "timestamp": f"2026-06-01T05:40:{second:06.3f}Z"}
            for kind, second in events
        ],
        "tools": [{"tool_wall_latency_ms": ms} for ms in tools_ms],
    }


def test_tracelabs_data_set_has_the_pauses_of_tools_and_users(save):
    calls = ("user_message", 1), ("tool_call", 5), ("tool_call", 6)
    results = ("tool_result", 7), ("tool_result", 9.5)
    rows = [
        agent_round(0, 0, 2000, *calls, tools_ms=[2000, 3500]),
        agent_round(2, 2500, 90, ("user_message", 42), ("text", 43)),
        agent_round(1, 2100, 400, *results, ("text", 12), ("usage_report", 13)),
        agent_round(0, 0, 70, ("user_message", 4), ("text", 5), session="b"),
    ]
    expected = [
        (0, 2000, None, 0),
        (3000, 70, None, 0),
        (5500, 2500, 3500, 2100),
        (37_500, 2590, 30_000, 2500),
    ]
    assert turns_of(save(rows, "rounds.jsonl.gz")) == expected
    save(rows[:2], "parts/1.jsonl")
    assert turns_of(save(rows[2:], "parts/2.jsonl").parent) == expected


@pytest.mark.parametrize(
    "first, second, delay_ms",
    [
        ([("user_message", 20)], [("user_message", 30)], 8000),
        ([("text", 20)], [("text", 30), ("tool_result", 40)], 10_000),
        ([("text", 20)], [("user_message", 19)], 0),
        ([("text", 20)], [], 300),
        ([], [], 300),
    ],
    ids=["no answer", "own result", "overlap", "one untimed", "untimed"],
)
def test_a_pause_between_tracelabs_rounds_with_few_events(
    save, first, second, delay_ms
):
    rows = [
        agent_round(0, 0, 2000, *first, tools_ms=[100, None, -5, 200]),
        agent_round(1, 2100, 400, *second),
    ]
    assert turns_of(save(rows)) == [
        (0, 2000, None, 0),
        (2000 + delay_ms, 2500, delay_ms, 2100),
    ]


def test_tracelabs_copied_and_empty_rounds_are_left_out(save, notes):
    first = agent_round(0, 0, 2000, ("text", 1))
    others = [agent_round(0, 2100, 400, ("text", 9)), agent_round(1, 0, 0)]
    assert [turn[1] for turn in turns_of(save([first, first, *others]))] == [2000, 2500]
    twice, empty = notes()
    assert "twice: 1" in twice and "no prompt: 1" in empty


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"prefix_tokens": -1}, "prefix_tokens"),
        ({"prefix_tokens": 1 << 24}, "a prompt has 1 to"),
        ({"timing_events": [{"event_type": "text", "timestamp": "1/6"}]}, "ISO date"),
    ],
)
def test_a_bad_round_of_tracelabs_data_set_is_named(save, fields, cause):
    with pytest.raises(ValueError, match=f"line 2: .*{cause}"):
        read(save([agent_round(0, 0, 9), agent_round(1, 9, 9) | fields]))


def test_a_large_tracelab_trace_gets_larger_blocks(save, notes, monkeypatch):
    monkeypatch.setattr(tracelab, "MAX_BLOCKS", 30)
    path = save(EXPORT, "export.csv")
    assert [len(request[3]) for request in read(path)] == [9, 3, 10]
    assert "blocks of 256 tokens" in notes()[0]
    assert read_trace(path, ReadOptions(block_size=64)).block_size == 64
