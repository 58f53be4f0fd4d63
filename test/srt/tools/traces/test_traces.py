"""Reading a trace: files as users save them, limits, times, blocks and sessions."""

import gzip
import json
import os
import pickle
import random

import pytest
from support.commands import ROWS, command, lines
from support.trace_files import read, row

from sglang_mla_eviction.tools.traces import reading
from sglang_mla_eviction.tools.traces.blocks import BlockIds, as_words
from sglang_mla_eviction.tools.traces.forms import read_trace
from sglang_mla_eviction.tools.traces.lines import MAX_LINE_CHARS


def test_ids_are_equal_exactly_where_prefixes_are():
    draw, ids, named = random.Random(0), BlockIds(), {}
    for _ in range(500):
        contents = draw.choices([-1, 0, 1 << 63], k=draw.randrange(9))
        for end, block in enumerate(ids.chain(as_words(contents)).tolist(), start=1):
            assert named.setdefault(tuple(contents[:end]), block) == block
    assert sorted(named.values()) == list(range(len(named)))


def as_text(value):
    return list(map(str, value)) if isinstance(value, list) else str(value)


@pytest.mark.parametrize(
    "text, name",
    [
        (lines(ROWS), "trace.jsonl.gz"),
        (lines(ROWS), "lines.json"),
        ("\ufeff" + lines(ROWS), "bom.jsonl"),
        (lines(ROWS).replace("\n", "\r\n\r\n"), "crlf.jsonl"),
        (lines(ROWS).strip(), "no-last-newline.jsonl"),
        (lines({k: as_text(v) for k, v in r.items()} for r in ROWS), "strings.jsonl"),
        (lines(r | {"server": "gpu-1"} for r in ROWS), "more-fields.jsonl"),
        (lines([ROWS[3], *ROWS[:3]]), "out-of-order.jsonl"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_a_trace_as_users_save_it_reads_like_a_clean_one(save, text, name):
    assert read(save(text, name)) == read(save(ROWS))


def test_a_trace_can_come_through_a_pipe(save):
    source, sink = os.pipe()
    os.write(sink, lines(ROWS).encode())
    os.close(sink)
    assert read(save(ROWS).joinpath(f"/dev/fd/{source}")) == read(save(ROWS))
    os.close(source)


def test_a_last_line_may_be_cut_at_any_byte(save, notes):
    last = (
        b'{"timestamp": 1234.5e-1, "a": [-1, null, true, {}], "b": "\\u00e9\xc3\xa9"}'
    )
    clean = read(save(ROWS))
    for end in range(1, len(last)):
        assert read(save(lines(ROWS).encode() + last[:end])) == clean, last[:end]
    assert len(notes()) == len(last) - 1
    assert all("line 5: the last line is cut short" in note for note in notes())


@pytest.mark.parametrize(
    "last", ["nonsense", "{'a': 1}", '{"input_length": "x"}', "{},"]
)
def test_a_bad_last_line_is_not_taken_for_a_cut(save, last):
    with pytest.raises(ValueError, match="line 5"):
        read(save(lines(ROWS) + last))


@pytest.mark.parametrize(
    "line, cause",
    [
        ("nonsense", "JSON is malformed"),
        (json.dumps(ROWS[0])[:30], "malformed"),
        (json.dumps(ROWS[0] | {"input_length": -1}), "input_length"),
        ('{"timestamp": 0, "output_length": 9}', "`input_length` is missing"),
        (json.dumps(ROWS[0] | {"input_length": 100}), "--block-size"),
        (json.dumps(ROWS[0] | {"timestamp": "nan"}), "timestamp"),
        (json.dumps(ROWS[0] | {"delay": -1}), "delay"),
        (json.dumps(ROWS[0] | {"version": 2}), "version"),
        ('{"x": ' + "[" * 100_000, "nested past the limit"),
        ("9" * MAX_LINE_CHARS, "limit of 32 MiB"),
    ],
    ids=range(10),
)
def test_a_bad_line_gets_a_short_error_with_its_number(save, capsys, line, cause):
    path = save(f"{lines(ROWS[:2])}{line}\n{lines(ROWS)}")
    words = ["replay", path, "--model-path", "x", "--pool-tokens", 1]
    status, error = command(capsys, *words)
    assert (status, error.count("\n")) == (2, 1)
    assert "line 3: " in error and cause in error


@pytest.mark.parametrize(
    "content, cause",
    [
        ("\n \n", "holds no requests"),
        ("\n" * 100_001, "limit of 100,000 blank lines"),
        ("[" * 100_000, "one JSON object a line"),
        (json.dumps(ROWS), "one JSON object a line"),
        ([{"prompt_len": 5}], "a row needs `input_length`"),
        ([{"input_length": 5, "output_length": 1}], "no `hash_ids`"),
        ([ROWS[0], row([1])], "request 2 has no timestamp"),
        ([ROWS[0], row([1], session_id="b")], "request 2 begins session 'b' and"),
        (lines(ROWS).encode("utf-16"), "not UTF-8"),
    ],
    ids=range(9),
)
def test_a_file_that_is_no_trace_is_refused(save, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(save(content))


class MakesAFolder:
    """Shows whether its pickle was loaded."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


OTHER_FORMS = {
    "burstgpt.csv": "Timestamp,Model,Request tokens,Response tokens\n5,GPT-4,500,9\n",
    "lengths.csv": "input_len,output_len\n500,9\n",
    "dump.pkl": pickle.dumps({"requests": [MakesAFolder()]}),
    "ascii.pkl": pickle.dumps(MakesAFolder(), protocol=0),
    "agent.jsonl": [{"type": "user", "message": {"role": "user", "content": "Hi"}}],
    "tools.jsonl": [{"tool": "ls", "input": {"path": "."}, "output": "a"}],
    "prompts.jsonl": [{"input": "Hi"}],
    "events.jsonl": [{"event": "tool_use", "name": "ls"}],
    "chat.json": json.dumps({"messages": [{"role": "user"}]}, indent=1),
    "one-line.json": json.dumps({"messages": []}),
    "server.log": "[2026-03-01 10:00:00] Prefill batch, prefix_len=0\n",
    "table.parquet": b"PAR1\x15\x04\x15\xe0\x01",
}


@pytest.mark.parametrize("in_folder", [False, True], ids=["file", "folder"])
@pytest.mark.parametrize("name", OTHER_FORMS)
def test_any_other_form_gets_the_list_of_forms(save, monkeypatch, name, in_folder):
    path, _ = (save(OTHER_FORMS[name], f"other/{n}-{name}") for n in (1, 2))
    monkeypatch.chdir(path.parent)
    with pytest.raises(ValueError) as error:
        read(path.parent if in_folder else path)
    message = str(error.value)
    assert message.startswith(str(path.parent))
    for form in ("recordings", "Mooncake", "LMCache", "kv-cache-tester", "TraceLab"):
        assert form in message.partition("The forms that are read")[2]
    assert "run SGLang with --log-requests --log-requests-level 3" in message
    assert not os.path.exists("unpickled")


def test_a_small_gzip_of_huge_rows_is_refused(tmp_path):
    member = gzip.compress(lines([row([1] * 500_000, 1 << 24, block_size=16)]).encode())
    (tmp_path / "trace.gz").write_bytes(member * 1000)
    with pytest.raises(ValueError, match="limit of 200 times its size"):
        read(tmp_path / "trace.gz")


@pytest.mark.parametrize("limit, most", [("MAX_REQUESTS", 4), ("MAX_BLOCKS", 25)])
def test_a_trace_has_a_limit_on_its_size(save, monkeypatch, limit, most):
    monkeypatch.setattr(reading, limit, most)
    assert len(read(save(ROWS))) == 4
    with pytest.raises(ValueError, match=f"more than the limit of {most} "):
        read(save([*ROWS, ROWS[0]]))


def test_a_recording_with_no_server_still_opens(save):
    line = (
        '{"timestamp":3.5,"input_length":9,"output_length":4,'
        '"hash_ids":[81,5,77],"block_size":4,"version":1}\n'
    )
    trace = read_trace(save(line))
    assert (trace.block_size, trace.server) == (4, None)
    assert read(save(line)) == [(0, 9, 4, [0, 1, 2])]


def test_only_a_recording_of_one_server_names_it(save):
    rows = [
        row([1], block_size=512, server={"pool_tokens": tokens, "page_size": 1})
        for tokens in (4096, 4096, 8192, 0)
    ]
    assert read_trace(save(rows[:2])).server.pool_tokens == 4096
    assert read_trace(save(rows[:3])).server is None
    with pytest.raises(ValueError, match="line 4, server.*pool_tokens"):
        read_trace(save(rows))


def test_rows_with_no_timestamp_follow_one_another(save):
    path = save([row([2]), row([1]), row([2])])
    assert read(path) == [(0, 512, 5, [0]), (100, 512, 5, [1]), (200, 512, 5, [0])]
    assert [request[0] for request in read(path, clients=2)] == [0, 0, 100]
    assert not read_trace(path).has_timestamps


@pytest.mark.parametrize("unit, zeros", [("s", 0), ("ms", 3), ("us", 6), ("ns", 9)])
def test_dates_show_their_unit(save, notes, unit, zeros):
    path = save([row([1], timestamp=f"175378060{s}{'0' * zeros}") for s in (7, 5)])
    assert [request[0] for request in read(path)] == [0, 2000]
    assert [f"as {unit} since 1970" in note for note in notes()] == [True] * (
        unit != "ms"
    )
    assert read(path, time_unit="s")[1][0] == 2000 * 10**zeros


def test_tokens_that_no_id_covers_are_unique(save, notes):
    rows = [row([*range(64)], 2288, timestamp=0)] * 2
    path = save([*rows, row([*range(21)], 377, timestamp=0)])
    with pytest.raises(ValueError, match="line 1.*--block-size.*suggests 32"):
        read(path)
    blocks = [request[3] for request in read(path, block_size=32)]
    assert blocks == [[*range(64)], [*range(64)], [*range(12)]]
    (note,) = notes()
    assert "480 prompt tokens have no hash id" in note and "1 rows have spare" in note


@pytest.mark.parametrize("tokens, stated", [(2048, None), (128, 512)])
def test_a_block_size_that_most_rows_contradict_is_refused(save, tokens, stated):
    with pytest.raises(ValueError, match=f"suggests {tokens // 2}"):
        read(save([row([1, 2], tokens, timestamp=0)]), block_size=stated)


def session(name, turns, **first):
    later = [row(ids, session_id=name, delay=1000) for ids in turns[1:]]
    return [row(turns[0], session_id=name, **first), *later]


def test_turns_of_new_tokens_build_on_their_session(save, notes):
    rows = session("a", [[1, 2, 3, 4], [5], [6]], timestamp=0)
    path = save(rows + session("b", [[1, 2, 3, 4], [5]], timestamp=9000))
    assert read(path) == [
        (0, 2048, 5, [0, 1, 2, 3, 4]),
        (1100, 2565, 5, [0, 1, 2, 3, 4, 5]),
        (2200, 3082, 5, [0, 1, 2, 3, 4, 5, 6]),
        (9000, 2048, 5, [0, 1, 2, 3, 7]),
        (10100, 2565, 5, [0, 1, 2, 3, 7, 8]),
    ]
    (note,) = notes()
    assert "only its turn's new tokens" in note
    turns = [(r.session, r.delay_ms) for r in read_trace(path).requests]
    assert turns == [(0, None), (0, 1000), (0, 1000), (1, None), (1, 1000)]
    assert [r[1] for r in read(path, turns="whole")] == [2048, 512, 512, 2048, 512]


def test_turns_that_repeat_ids_are_whole_prompts(save, notes):
    path = save(session("a", [[1], [1, 2], [1, 2, 3]]) + session("b", [[4], [4, 5]]))
    assert [request[:2] for request in read(path, clients=1)] == [
        *[(0, 512), (1100, 1024), (2200, 1536)],
        *[(2300, 512), (3400, 1024)],
    ]
    assert "1 at a time" in notes()[0] and "taken as a whole prompt" in notes()[1]
    assert [request[0] for request in read(path)] == [0, 0, 1100, 1100, 2200]
    assert read(path, turns="new")[-1][1] == 3082


def test_turns_of_both_kinds_need_the_flag(save):
    path = save(session("a", [[1], [1, 2], [3]]))
    with pytest.raises(ValueError, match="1 of 2 later turns.*--turns whole"):
        read(path)
    assert len(read(path, turns="whole")) == 3


def test_turns_cannot_build_up_past_the_limit(save):
    rows = [{"session_id": 1, "input_length": 1 << 23, "output_length": 1}] * 2
    with pytest.raises(ValueError, match="built up, its turns pass the limit"):
        read(save(rows))


@pytest.mark.parametrize(
    "names, cause",
    [
        (["a.jsonl", "b.jsonl"], "its own cache"),
        (["a.jsonl", "b.json"], "of one form"),
        (["a.csv"], "has no .json"),
    ],
)
def test_an_unclear_folder_is_refused(save, names, cause):
    paths = [save(ROWS, f"folder/{name}") for name in names]
    with pytest.raises(ValueError, match=cause):
        read(paths[0].parent)
