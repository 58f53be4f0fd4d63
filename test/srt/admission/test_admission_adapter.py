"""What admission has to know about SGLang's scheduler, on the real one."""

import re
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.overload import (
    CONTEXT_BLOCKS,
    HOST,
    ON,
    POOL_TOKENS,
    agents,
    bounded,
    on_arrival,
    served,
)
from support.simulations import BLOCK, inspect, request, scenario

import sglang.srt
from sglang.srt.managers.scheduler_components.request_list import move
from sglang_mla_eviction.admission.controller import Verdict
from sglang_mla_eviction.admission.prefixes import WaitingPrefixes
from sglang_mla_eviction.plugin.admission_hook import PlannerStandIn
from sglang_mla_eviction.tools.simulate.clients import Load
from sglang_mla_eviction.tools.simulate.run import start
from sglang_mla_eviction.tools.workers import run_in_workers

pytestmark = pytest.mark.slow


def controller_of(server):
    return server.scheduler.mla_eviction.features["admission"].queue.controller


def is_holding(server):
    """With several in the line, and nobody else to prefill."""
    controller, scheduler = controller_of(server), server.scheduler
    return (
        len(controller.held) > 3
        and next(controller.verdicts(set()))[1] is Verdict.HOLD
        and not (controller.ready or scheduler.chunked_req)
        and len(scheduler.waiting_queue) == len(controller.held)
        and 1 < len(scheduler.running_reqs) < 5
    )


def while_holding(look, *flags, requests=None):
    def work(each, _):
        server = start(each)
        server.run(lambda: is_holding(server))
        assert is_holding(server)
        return look(server)

    options = {"pool_tokens": POOL_TOKENS, "load": Load(clients=12)}
    return run_in_workers(
        work, [scenario(requests or agents(), *bounded(0), *flags, **options)]
    )[0]


def test_it_has_each_name_that_the_scheduler_asks_its_planner_for():
    managers = Path(sglang.srt.__path__[0], "managers")
    text = "".join(path.read_text() for path in managers.glob("scheduler*.py"))
    # These are used at start-up, or by a callback that the adapter takes out.
    early = {
        "on_bounded_lpm_state_change",
        "retire_waiting_members",
        "uniboost_gamma_ada",
    }
    asked = set(re.findall(r"\.schedule_planner\.(\w+)", text)) - early
    assert len(asked) == 8 and asked <= set(dir(PlannerStandIn))


@pytest.mark.parametrize("streams", [False, True])
def test_a_full_queue_refuses_new_contexts_and_no_warm_turn(streams):
    def watch(server):
        scheduler, timeline = server.scheduler, server.clients.timeline
        refuse, timeline.displaced = scheduler._abort_unavailable, []

        def refusing(req, **more):
            timeline.displaced += [req.rid] * (req in scheduler.waiting_queue)
            refuse(req, **more)

        scheduler._abort_unavailable = refusing
        on_arrival(lambda _, sent: setattr(sent, "stream", streams))(server)

    flags = *ON, "--max-queued-requests", "3"
    # A new one comes every two seconds, and the pool has room for five.
    requests = [
        request(2 * n, 1000 * n, CONTEXT_BLOCKS + turn, 100, n, 0.1 if turn else None)
        for n in range(24)
        for turn in range(12)
    ]
    (ours,) = served(requests, flags, load=Load(tries=1), change=watch)
    assert ours.is_on and ours.holds and len(ours.failed_sessions) > 5
    refused = np.flatnonzero(ours.aborted)
    turns = refused[refused % 12 > 0]
    assert len(turns) < len(refused) / 4
    assert bool(ours.displaced) != streams


def test_short_requests_that_fill_the_queue_displace_no_long_prompt():
    short = [request(20 + n / 8, 90_000 + n, 1, 200) for n in range(300)]
    long = [request(25 + 2 * n, 50_000 + 1000 * n, CONTEXT_BLOCKS) for n in range(15)]
    flags = "--max-running-requests", "16", "--max-queued-requests", "16"
    options = {"load": Load(clients=4, tries=1), "pool_tokens": 30 * POOL_TOKENS}
    requests = [*agents(4, 30), *short, *long]
    stock, ours = served(requests, flags, (*ON, *flags), **options)
    served_stock, served_ours = ((~run.aborted[-15:]).sum() for run in (stock, ours))
    assert stock.aborted.any() and served_ours >= 0.8 * served_stock > 0


def test_a_cold_request_that_does_not_fit_shuts_no_warm_turn_out():
    long_answers = [request(0, 1000 * n, 64, 3000) for n in range(1, 4)]
    cold, turn = request(8, 9000, 100), request(10, 1000, 65)
    (ours,) = served([*long_answers, cold, turn], ON, load=Load())
    cold_s, turn_s = ours.waits_s[-2:]
    assert turn_s < 0.5 and 10 < cold_s < 60


def test_passes_that_are_run_for_peers_do_not_use_up_a_hold():
    def look(server):
        scheduler, queue = (
            server.scheduler,
            server.scheduler.mla_eviction.features["admission"].queue,
        )
        queue.begin_pass(2)
        before = queue.controller._wait_credit_s
        idle = scheduler.dp_attn_adapter.get_idle_batch()
        for _ in range(500):
            scheduler.forward_ct += 1
            idle.forward_iter, idle.launch_ts = scheduler.forward_ct, time.monotonic()
            queue.on_launch(idle)
            server.clock.now_s += 0.2
            queue.on_result(idle)
            queue.begin_pass(2)
        return queue.controller._wait_credit_s - before

    assert while_holding(look) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("is_relabelled", [False, True])
def test_a_peers_prefill_does_not_change_the_price_of_ours(is_relabelled):
    def look(server):
        scheduler = server.scheduler
        queue, batch = (
            scheduler.mla_eviction.features["admission"].queue,
            scheduler.running_batch,
        )
        queue.begin_pass(2)
        before_s = queue.controller.prefill_time.seconds(9, 1e15)
        batch.prepare_for_decode()
        batch.is_extend_in_batch = True
        batch.global_num_tokens = [len(batch.reqs), 8192]
        if is_relabelled:
            batch.convert_decode_to_extend()
        for _ in range(500):
            scheduler.forward_ct += 1
            batch.forward_iter, batch.launch_ts = scheduler.forward_ct, time.monotonic()
            queue.on_launch(batch)
            server.clock.now_s += 1
            queue.on_result(batch)
            queue.begin_pass(2)
        return before_s, queue.controller.prefill_time.seconds(9, 1e15)

    before_s, after_s = while_holding(look)
    assert after_s == before_s > 0


def test_a_due_request_that_does_not_fit_makes_a_warm_turn_wait_as_stock_does():
    long_answers = [request(0, 1000 * n, 64, 3000) for n in range(1, 4)]
    requests = [*long_answers, request(8, 9000, 100), request(16, 1000, 65)]
    bounded = *ON[:2], '{"admission": true, "max_hold_s": 5}'
    stock, ours = served(requests, (), bounded, load=Load())
    assert 10 < ours.waits_s[-1] < 1.05 * stock.waits_s[-1]


@pytest.mark.falls_back("admission")
def test_a_shared_clock_that_stalls_ends_the_holds():
    def look(server):
        clock = server.scheduler.mla_eviction.clock
        # As one of several ranks, to which no tick comes any more.
        clock._received_s, clock._is_alone = clock.now_s(), False
        clock.due_ticks = list
        timeline = server.run()
        status = server.scheduler.mla_eviction.features["admission"].status
        return status, np.isnan(timeline.ended_s).any()

    assert while_holding(look, requests=agents(turns=16)) == ("failed", False)


def test_a_head_that_is_skipped_does_not_stop_the_line():
    def without_a_slot_for_the_head(server):
        scheduler = server.scheduler
        scheduler.enable_lora, scheduler.lora_drainer = True, None
        scheduler.can_schedule_lora_req = lambda req, _: (
            not req.rid.startswith("0.") or server.clock.now_s > 30
        )

    requests = [request(0, 0, CONTEXT_BLOCKS), request(20, 1000, CONTEXT_BLOCKS)]
    (ours,) = served(requests, ON, load=Load(), change=without_a_slot_for_the_head)
    assert ours.is_on and ours.waits_s[0] > 30 and ours.waits_s[1] < 3


@pytest.mark.parametrize(
    "blocks, flags, cuts_in",
    [
        (160, (), True),
        (160, ("--prefill-max-requests", "1"), False),
        (160, ("--max-running-requests", "2", "--enable-mixed-chunk"), False),
        # No memory is left beside it.
        (228, (), False),
    ],
)
def test_room_is_kept_only_for_a_cut_in_that_runs(blocks, flags, cuts_in):
    chunks = []

    def watch(server):
        worker, scheduler = server.scheduler.model_worker, server.scheduler
        forward = worker.forward_batch_generation

        def watching(batch, **more):
            if scheduler.chunked_req is not None:
                chunks.append(batch.extend_num_tokens)
            return forward(batch, **more)

        worker.forward_batch_generation = watching

    requests = [request(0, 0, 12, 4000), request(1, 1000, blocks), request(2, 0, 15)]
    run = scenario(requests, *ON, *flags, pool_tokens=POOL_TOKENS)
    ((timeline, chunks),) = inspect(
        [run], lambda s: (s.clients.timeline, chunks), watch
    )
    assert len(chunks) > 8 and min(chunks) > 8192 - 128
    assert (timeline.first_token_s[2] < timeline.first_token_s[1]) == cuts_in


def test_a_held_request_goes_once_another_has_brought_its_prefix():
    others = [request(8, 50_000 + 1000 * n, CONTEXT_BLOCKS) for n in range(4)]
    twin = request(8, 50_000, CONTEXT_BLOCKS + 1)
    (ours,) = served([*agents(turns=30), *others, twin], ON)
    first_s, second_s, *_, twin_s = ours.first_token_s[-5:]
    assert first_s < twin_s < first_s + 2 and twin_s < second_s


def test_the_load_report_has_the_lines_true_new_tokens():
    def look(server):
        scheduler = server.scheduler
        requests = controller_of(server).held.order
        true = sum(waiting.prompt_tokens - waiting.hit_tokens for waiting in requests)
        return scheduler.load_inquirer.get_num_waiting_uncached_tokens(), true

    reported, true = while_holding(look, "--enable-metrics")
    assert reported == true > 3 * CONTEXT_BLOCKS * BLOCK


@pytest.mark.parametrize("coalesce", [False, True])
def test_the_prefill_delayer_hears_only_of_requests_that_may_go(coalesce):
    class Delayer(SimpleNamespace):
        """In place of the negotiation with other ranks, which always says no."""

        def negotiate_coalesce(self, **said):
            self.heard.append((said["local_prefillable"], said["waiting_queue_len"]))
            return SimpleNamespace(output_allow=False)

        _negotiate_should_allow_prefill = negotiate_coalesce

    def look(server):
        scheduler = server.scheduler
        # SGLang asks the delayer only about a request that has room.
        server.run(lambda: is_holding(server) and len(scheduler.running_reqs) < 4)
        scheduler.prefill_delayer = delayer = Delayer(
            coalesce=coalesce,
            _coalesce_params=SimpleNamespace(chunk=8192),
            attn_dp_enabled=True,
            _metrics_collector=None,
            _debug_log_enabled=False,
            heard=[],
        )
        for bound_s in (0, 0.001):
            scheduler.mla_eviction.features["admission"].set_max_hold(bound_s)
            scheduler.get_new_batch_prefill(scheduler.running_batch)
        return delayer.heard, len(scheduler.waiting_queue)

    heard, waiting = while_holding(look)
    assert heard == [(False, 0), (True, waiting)]


def test_a_request_may_join_the_queue_at_the_front():
    def look(server):
        scheduler = server.scheduler
        last = scheduler.waiting_queue[-1]
        move([last], scheduler.chunked_reqs)
        move([last], scheduler.waiting_queue, at=0)
        timeline = server.run()
        return scheduler.mla_eviction.features["admission"].is_on, np.isnan(
            timeline.ended_s
        ).any()

    assert while_holding(look) == (True, False)


def test_bounded_lpm_gives_up_a_member_that_loses_its_context():
    """It offers only its batch, so a member that is held would shut all others out."""

    def look(server):
        scheduler, controller = server.scheduler, controller_of(server)
        planner, adapter = scheduler.stock_planner, scheduler.schedule_planner._policy
        req = controller.held.order[-1].key
        controller.rematched(req, len(req.origin_input_ids) - 1)
        planner._bounded.members, planner._bounded.active = [req], True
        adapter._ranked, WaitingPrefixes.has_shrunk = [req], lambda *_: True
        return (
            list(adapter._still_ready()),
            req in controller.held,
            planner._bounded.members,
        )

    assert while_holding(look, "--schedule-policy", "lpm") == ([], True, [])


def test_a_waiting_prompt_is_matched_once_however_many_chunks_go_by():
    def count(server):
        match = WaitingPrefixes.match
        WaitingPrefixes.match = lambda *args: matches.append(1) or match(*args)

    matches = []
    requests = [request(0, 0, 16), request(1, 1000, 160), *[request(2, 0, 17)] * 12]
    flags = (*ON, "--chunked-prefill-size", "1024")
    run = scenario(requests, *flags, pool_tokens=POOL_TOKENS)
    assert inspect([run], lambda _: len(matches), count) == [len(requests)]


def test_admission_stays_on_as_storage_comes_and_goes(tmp_path, monkeypatch):
    def look(server):
        scheduler, states = server.scheduler, []
        cache = scheduler.tree_cache

        def note():
            scheduler.mla_eviction.add_to_state(state := {})
            ours, is_stock = state["mla_eviction"], scheduler.stock_planner
            assert ours["admission"] == (scheduler.schedule_planner is not is_stock)
            status = ours["features"]["admission"]["status"]
            states.append((cache.capacity.host_tokens, status))

        note()
        policy = {"hicache_write_policy": "write_back"}
        assert cache.attach_storage_backend("file", **policy)[0]
        note()
        assert cache.detach_storage_backend()[0]
        note()
        return states

    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(tmp_path))
    run = scenario([request(0, 0, 1)], *ON, *HOST, pool_tokens=4096)
    through, back = 3 * 4096 + 64, 4 * 4096 + 64
    expected = [(through, "on"), (back, "on"), (back, "on")]
    assert inspect([run], look) == [expected]
