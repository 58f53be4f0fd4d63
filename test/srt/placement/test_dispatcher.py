"""Placement's adapter, on SGLang's controller with sockets in place of its ranks."""

import time
from array import array

import pytest
import zmq
from support.harness import FLAG, publish_server_args
from support.inputs import fresh, model_folder

from sglang.srt import runtime_context
from sglang.srt.managers import data_parallel_controller as stock
from sglang.srt.managers import io_struct, req_types
from sglang.srt.managers.load_snapshot import LoadSnapshot
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs
from sglang_mla_eviction.config import CONFIG_FLAG
from sglang_mla_eviction.features.placement import CAPACITY_KEY, PlacementFailed
from sglang_mla_eviction.placement.placer import Placer


class Node(stock.DataParallelController):
    init_info = {CAPACITY_KEY: 100_000}

    def launch_dp_schedulers(self, server_args, port_args):
        self.max_total_num_tokens, self.inboxes = 100_000, []
        self._scheduler_init_infos.append(self.init_info)
        for rank in range(len(self.workers)):
            self.workers[rank] = self.context.socket(zmq.PUSH)
            self.workers[rank].bind(address := f"inproc://{rank}")
            self.inboxes.append(self.context.socket(zmq.PULL))
            self.inboxes[-1].connect(address)

    def rank_of(self, prompt, **fields):
        unset = ("input_text", "input_embeds", "mm_inputs", "token_type_ids")
        self.dispatching_with_trace(
            io_struct.TokenizedGenerateReqInput(
                input_ids=array("q", prompt),
                sampling_params=SamplingParams(),
                return_logprob=False,
                logprob_start_len=-1,
                top_logprobs_num=0,
                token_ids_logprob=None,
                stream=False,
                **dict.fromkeys(unset) | fields,
            )
        )
        (inbox,), _, _ = zmq.select(self.inboxes, [], [], 10)
        inbox.recv_multipart()
        return self.inboxes.index(inbox)


@pytest.fixture
def node():
    nodes = []

    def build(*flags, role=None):
        args = publish_server_args(model_folder(), FLAG, "--dp-size", 3, *flags)
        ports = PortArgs.init_new(args)
        if role is not None:
            runtime_context.publish(args, role=role)
        nodes.append(Node(args, ports, None))
        return nodes[-1]

    yield build
    for each in nodes:
        each.context.destroy(linger=0)


def test_a_retry_goes_to_the_rank_of_its_last_try_and_a_twin_does_not(node):
    controller, prompt = node(), fresh(3000)
    home = controller.rank_of(prompt, rid="first")
    for _ in range(3):
        controller.rank_of(fresh(20_000), routed_dp_rank=home)
    controller._request_dispatcher(io_struct.AbortReq(rid="first"))
    for inbox in controller.inboxes:
        assert inbox.poll(10_000) and inbox.recv_multipart()
    assert controller.rank_of(prompt, rid="second") == home
    assert controller.rank_of(prompt, rid="twin") != home


def test_a_rank_that_leaves_gets_nothing_and_comes_back_empty(node):
    node, prompt = node(), fresh(9000)
    home = node.rank_of(prompt)
    assert node.rank_of(prompt := prompt + fresh(50)) == home
    node.update_active_ranks(
        io_struct.ActiveRanksOutput(status=[r != home for r in range(3)])
    )
    assert home not in [node.rank_of(fresh(500)) for _ in range(6)]
    with pytest.raises(stock.DPRoutingUnavailable):
        node.rank_of(prompt, routed_dp_rank=home)
    node.update_active_ranks(io_struct.ActiveRanksOutput(status=[True] * 3))
    assert node.rank_of(fresh(500)) == home


def test_prompts_with_different_images_are_kept_apart(node):
    def with_image(text, image_hash):
        item = req_types.MultimodalDataItem(
            modality=req_types.Modality.IMAGE, hash=image_hash, offsets=[(4, 8)]
        )
        inputs = req_types.MultimodalProcessorOutput(mm_items=[item])
        node.rank_of(text, mm_inputs=inputs)
        return node.dispatch_policy.placer.table._tokens

    node, text = node(), fresh(9000)
    first = with_image(text, 2**64 - 1)
    same = with_image(text + [1], 2**64 - 1)
    other = with_image(text + [1, 2], 7)
    assert same - first < 1000 < 8000 < other - same


@pytest.mark.parametrize("config, is_on", [("{}", False), ('{"placement":true}', True)])
@pytest.mark.parametrize("flags", [("--load-balance-method", "round_robin"), ()])
def test_as_a_default_it_yields_to_a_method_and_to_stocks_cache(
    flags, config, is_on, node, monkeypatch
):
    if not flags:
        monkeypatch.setattr(Node, "init_info", {})
    assert node(*flags, CONFIG_FLAG, config).dispatch_policy.is_on == is_on


def test_the_switch_for_all_reaches_it_unless_other_keys_come_too(node):
    node = node()
    node.send_control_message = lambda _: None
    for values, is_on in (
        ({"mla_eviction_all": 0, "mla_eviction_learned": 1}, True),
        ({"mla_eviction_all": 0}, False),
        ({"mla_eviction_all": 1}, True),
    ):
        node._request_dispatcher(io_struct.SetInternalStateReq(server_args=values))
        assert node.dispatch_policy.is_on == is_on


def test_a_pause_is_no_silence(node):
    node = node()
    loads = node.dispatch_policy.placer.loads
    for rank, age_s in ((0, 60), (1, 0)):
        loads.update([LoadSnapshot(1, rank)], time.monotonic() - age_s)
    assert loads.responsive([0, 1], time.monotonic()) == [1]
    node._request_dispatcher(io_struct.ContinueGenerationReqInput())
    assert loads.responsive([0, 1], time.monotonic()) == [0, 1]


@pytest.mark.falls_back("placement")
def test_a_bug_falls_back_to_stocks_choice(node, monkeypatch):
    node, prompt = node(), fresh(9000)
    monkeypatch.setattr(Placer, "_match", None)
    node.send_control_message = (sent := []).append
    ranks = [node.rank_of(prompt := prompt + fresh(50)) for _ in range(4)]
    assert ranks == [0, 1, 2, 0] and sent == [PlacementFailed()]


def test_it_starts_with_only_the_controllers_namespaces(node, monkeypatch):
    monkeypatch.setattr(runtime_context, "_ROLE_NS_MODE", "enforce")
    node, prompt = node(role="dp_controller"), fresh(9000)
    with pytest.raises(ValueError, match="memory"):
        runtime_context.get_memory()
    assert len({node.rank_of(prompt := prompt + fresh(50)) for _ in range(3)}) == 1


@pytest.mark.parametrize("flags", [(), ("--disable-radix-cache",)], ids=["rust", "off"])
def test_it_stands_aside_with_the_rust_server_or_no_cache(flags, node, monkeypatch):
    monkeypatch.setenv("SGLANG_RUST_SERVER", str(int(not flags)))
    placement, state = node(*flags).dispatch_policy, {}
    placement.add_to_state(state)
    assert not state["mla_eviction"]["placement"]
    reason = state["mla_eviction"]["features"]["placement"]["reason"]
    assert ("keeps no prefixes" if flags else "SGLANG_RUST_SERVER") in reason


def test_it_stands_aside_where_the_bootstrap_room_fixes_the_rank(node):
    node, prompt = node("--load-balance-method", "follow_bootstrap_room"), fresh(9000)
    ranks = [node.rank_of(prompt + fresh(n), bootstrap_room=n) for n in (5, 6, 7)]
    assert ranks == [2, 0, 1]
