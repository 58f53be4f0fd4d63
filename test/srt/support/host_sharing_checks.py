"""The steps and checks that the tests of host sharing run on a real server."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests
from benchlib.server import greedy

from sglang_cpu_platform.model import VOCAB
from sglang_mla_eviction.host_sharing.mapping import FILE_NAME
from support import load
from support.host_servers import (
    counts,
    pools,
    probe,
    set_write_policy,
    slow_down,
)

PAGE = 16
# Two layers of 576 floats.
TOKEN_BYTES = 4608
# The longest two of the prompts that share no prefix.
PAIR = sorted(range(1, 96, 2), key=lambda index: -len(load.PROMPTS[index]))[:2]


def overfill_and_return(server, stock_run, uses=1):
    """Sends more than the device holds, and then the first of it again."""
    unrelated = list(range(1, 49, 2))
    for order in (sorted(unrelated * uses), unrelated[:8]):
        outputs, _ = load.send(server, prompts=[load.PROMPTS[i] for i in order])
        assert outputs == [stock_run.outputs[i] for i in order]


def pss_bytes(mappings):
    return sum(mapping["pss_bytes"] for mapping in mappings)


def check_figures(server, groups, stock_tokens, token_bytes=TOKEN_BYTES):
    """The kernel's figures, and then those of /server_info, the log and the gauges."""
    mapped, size = pools(server), len(groups[0])
    (tokens,) = {pool["slots"] for pool in mapped}
    shared_bytes = tokens * token_bytes
    assert len({pool["inode"] for pool in mapped}) == len(groups)
    for ranks in groups:
        group = [mapped[rank] for rank in ranks]
        assert len({pool["inode"] for pool in group}) == 1
        assert pss_bytes(group) == pytest.approx(shared_bytes, rel=0.01)

    # Data-parallel ranks answer in any order.
    states = [state["mla_eviction"] for state in load.states(server)]
    ours = min(states, key=lambda state: state["host_sharing"]["ranks"])
    assert ours["features"]["host_sharing"]["status"] == "on"
    assert {k: v for k, v in ours["host_sharing"].items() if "state" not in k} == {
        "scope": "socket",
        "ranks": groups[0],
        "shared_bytes": shared_bytes,
        "host_tokens": tokens,
        "stock_host_tokens": stock_tokens,
    }
    stock_tokens = ours["host_sharing"]["stock_host_tokens"]
    assert 0.93 * size < tokens / stock_tokens < size
    assert (
        f"for ranks {groups[0]}, with one copy for each socket: "
        f"{shared_bytes / 1e9:.2f} GB hold {tokens:,} tokens, "
        f"and stock's copies would hold {stock_tokens:,}"
    ) in server.log
    gauges = {"active": 1, "ranks": size, "bytes": shared_bytes, "tokens": tokens}
    for name, value in (gauges | {"stock_tokens": stock_tokens}).items():
        found = load.samples(server, f"sglang:mla_host_sharing_{name}")
        assert {each for _, each in found} == {value}


@contextlib.contextmanager
def checking_copies(server, writers):
    """Within the block only `writers` write, and all load, with no wrong byte. The list
    then has each rank's counts."""
    seen = []
    counts(server)
    yield seen
    seen += counts(server)
    print(seen)
    assert [rank for rank, each in enumerate(seen) if each["written"]] == writers
    assert all(each["loaded"] and not each["wrong"] for each in seen), seen


def check_under_stress(server, stock_run, writers):
    """With aborts, retraction and a flush. Returns each rank's counts."""
    assert load.update(server, learned=1)
    slow_down(server, writes=writers[-1:], loads=[1])
    with checking_copies(server, writers) as seen:
        load.stress(server, stock_run)
    assert seen[0]["rewritten"] and "Testing retraction" in server.log
    assert all(result["ok"] for result in load.audit(server))
    return seen


def check_selective_writes(server, stock_run):
    """With a slow reader, and the eviction policy switched off."""
    set_write_policy(server, "write_through_selective")
    assert load.update(server, learned=0)
    slow_down(server, loads=[server.ranks - 1])
    with checking_copies(server, writers=[0]):
        # Only what is used twice is written.
        overfill_and_return(server, stock_run, uses=2)


def check_after_the_policy_falls_back(server, stock_run, writers):
    assert load.update(server, learned=1)
    slow_down(server, writes=writers, loads=[1])
    load.inject(server, "break_policy")
    with checking_copies(server, writers):
        overfill_and_return(server, stock_run)
    assert not load.is_active(server)
    assert all(result["ok"] for result in load.audit(server))


def load_in_the_pass_that_writes(server, writers):
    """Returns the outputs for PAIR, and each rank's counts. Whether one pass does both
    depends on how the two requests reach the scheduler, so it may take a few tries."""
    for _ in range(10):
        outputs, seen = send_the_pair(server, writers)
        if all(each["loaded_in_same_pass"] for each in seen):
            return outputs, seen
    pytest.fail(f"No pass loaded a page that it had written: {seen}")


def send_the_pair(server, writers):
    """The first prompt is on the host, and the second is the oldest in a full pool. So
    loading the first evicts the second, which is then loaded too."""
    # Eviction and admission would each keep a prefix that a waiting request needs.
    assert load.update(server, all=0)
    load.flush(server)
    slow_down(server)
    probe(server, "erase")
    prompts, draw = [load.PROMPTS[index] for index in PAIR], random.Random(0)
    for prompt in prompts:
        server.generate(prompt, 1)
    free_pages = load.POOL_TOKENS // PAGE - len(prompts[1]) // PAGE - 2
    for done in range(0, free_pages, 7):
        pages = min(7, free_pages - done)
        server.generate(draw.choices(range(8, VOCAB), k=pages * PAGE + 1), 1)

    slow_down(server, writes=writers, delay_s=1)
    replies = server.post("/generate", greedy(prompts, load.NEW_TOKENS)).json()
    seen = counts(server)
    print(seen)
    return [reply["output_ids"] for reply in replies], seen


def check_a_load_waits_for_the_write_of_its_pass(server, stock_run, writers):
    outputs, seen = load_in_the_pass_that_writes(server, writers)
    assert not any(each["wrong"] for each in seen), seen
    assert outputs == [stock_run.outputs[index] for index in PAIR]


def check_a_drift_stops_the_server(server, stock_run):
    def send_until_it_stops():
        with pytest.raises(requests.ConnectionError):
            for prompt, output in zip(load.PROMPTS, stock_run.outputs, strict=True):
                assert server.generate(prompt, load.NEW_TOKENS)["output_ids"] == output

    load.flush(server)
    probe(server, "drift", 1)
    with ThreadPoolExecutor(1) as background:
        client = background.submit(send_until_it_stops)
        error = "] The ranks that share a host pool have allocated different pages"
        try:
            load.eventually(lambda: error in server.log or client.done(), 120)
        finally:
            server.kill()
    client.result()
    assert error in server.log


def processes(server):
    parent = psutil.Process(server.pid)
    return [parent, *parent.children(recursive=True)]


def files_of(process):
    """Those that it maps or has open."""
    paths = {mapping.path for mapping in process.memory_maps()}
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            paths.add(str(link.readlink()))
    return paths


def ranks_that_hold_a_shared_pool(server):
    return [p for p in processes(server) if FILE_NAME in " ".join(files_of(p))]


def kill(server):
    """Sends SIGKILL, and waits for all of the server's processes to end. Returns the
    sizes of the files that they leave in /dev/shm, where SGLang has a few."""

    def has_ended(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    family = processes(server)
    used = {Path(path) for process in family for path in files_of(process)}
    server.kill()
    load.eventually(lambda: all(map(has_ended, family)))
    left = [path for path in used if path.is_relative_to("/dev/shm") and path.exists()]
    sizes = {path.stat().st_size for path in left}
    for path in left:
        path.unlink()
    return sizes
