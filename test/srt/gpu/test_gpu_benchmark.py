"""benchmark/gpu.py, in its CPU mode."""

import subprocess
import sys

import pytest
from benchlib.agents import Reply
from benchlib.timed_load import Turn, agent_figures
from support.environments import ROOT
from support.markdown import table_of


def turn(agent, sent_s, wait_s, cached_tokens=0):
    return Turn(agent, sent_s, Reply(100, cached_tokens, [], wait_s, wait_s + 1, 0))


def test_an_unserved_agent_is_counted_with_its_wait_up_to_the_end():
    in_warm_up = turn(0, sent_s=0, wait_s=8)
    measured = [turn(0, 10, 1, cached_tokens=80), turn(1, 8, 3)]
    served_too_late = turn(2, sent_s=33, wait_s=50)
    turns = [in_warm_up, *measured, served_too_late]
    figures = agent_figures(turns, count=4, start_s=10, end_s=40)
    assert (figures["Requests a minute"], figures["Tokens hit, %"]) == ("4.0", "40.0")
    assert figures["First token, s: longest"] == "7.000"
    assert figures["Agents with no turn"] == "2"
    with pytest.raises(ValueError, match="No turn ended"):
        agent_figures([in_warm_up, served_too_late], count=4, start_s=10, end_s=40)


def run_part(folder, part, options=""):
    """Returns the report's text, and the rows of its table."""
    command = [sys.executable, ROOT / "benchmark/gpu.py", "--cpu", "--parts", part]
    subprocess.run([*command, *options.split()], cwd=folder, check=True)
    report = (folder / "mla-gpu-benchmark.md").read_text()
    return report, table_of(report)


@pytest.mark.matrix
def test_the_agents_table(tmp_path):
    options = "--agents 2 --host-agents 3 --seeds 0 --warm-up 1 --duration 6"
    report, rows = run_part(tmp_path, "agents", f"{options} --random-seed 7")
    assert "--random-seed 7" in report and "no GPU" in report
    assert [row["Agents"] for row in rows] == ["2", "2", "3", "3", "3"]
    assert len({row["Setting"] for row in rows}) == 5
    for row in rows:
        assert float(row["Tokens hit, %"]) > 0 and row["Agents with no turn"] == "0"


@pytest.mark.matrix
def test_the_overhead_table(tmp_path):
    _, rows = run_part(tmp_path, "overhead")
    assert [row["Clients"] for row in rows] == ["1", "8"]
    assert {"the flag", "Ratio"} <= rows[0].keys()


@pytest.mark.matrix
def test_the_pinning_table(tmp_path):
    _, rows = run_part(tmp_path, "pinning", "--pinned-gib 0.0625")
    assert [row["Pool"] for row in rows] == [
        "Stock's, one for each rank",
        "Ours, shared",
    ]
