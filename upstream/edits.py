"""The changes to SGLang's own files, for each commit that has any."""

from typing import NamedTuple

from sglang_mla_eviction.config import CONFIG_HELP, FLAG_HELP


class Edit(NamedTuple):
    path: str  # under python/sglang/srt
    old: str
    new: str
    places: int = 1


def after(path: str, anchor: str, lines: str) -> Edit:
    return Edit(path, anchor, anchor + lines)


def before(path: str, anchor: str, lines: str) -> Edit:
    return Edit(path, anchor, lines + anchor)


OURS = "from sglang.srt.mem_cache.mla_eviction"
CACHE = "mem_cache/unified_radix_cache.py"
SCHEDULER = "managers/scheduler.py"
STATE = "managers/scheduler_components/internal_state.py"
CANARY = "kv_canary/pool_patcher/api.py"

VICTIM_HOOKS = [
    after(
        "mem_cache/base_prefix_cache.py",
        "    supports_media_prefix = False\n",
        "    # Set by a subclass that leaves the tree and its matching as they are.\n"
        "    has_stock_tree = False\n",
    ),
    Edit(
        "managers/schedule_policies/bounded_lpm.py",
        "        if type(cache) not in (RadixCache, UnifiedRadixCache):\n",
        "        is_stock = type(cache) in (RadixCache, UnifiedRadixCache)\n"
        "        if not (is_stock or cache.has_stock_tree):\n",
    ),
    Edit(
        "kv_canary/radix_cache_walker.py",
        "    if type(radix_cache) is not UnifiedRadixCache:\n",
        "    is_stock = type(radix_cache) is UnifiedRadixCache\n"
        "    if not (is_stock or radix_cache.has_stock_tree):\n",
    ),
    before(
        CACHE,
        "\n        # Apply the host-insert walk's actions before",
        "        self.on_host_inserted(insert_result)\n",
    ),
    before(
        CACHE,
        "    def _evict_device_walk(\n",
        """\
    def on_host_inserted(self, result: InsertResult) -> None:
        \"""For subclasses: a prefetch from storage has reached the host tier.\"""

""",
    ),
]

ADMISSION_HOOKS = [
    before(
        SCHEDULER,
        "from sglang.srt.managers.decode_rows import DecodeRows\n",
        "from sglang.srt.managers.admission_policy import AdmissionPolicy\n",
    ),
    Edit(
        SCHEDULER,
        """\
        self.schedule_planner.on_bounded_lpm_state_change = lambda active: (
            self.waiting_queue.set_on_leave(
                self.schedule_planner.retire_waiting_members if active else None
            )
        )
""",
        """\
        self.admission_policy: Optional[AdmissionPolicy] = None
        self.schedule_planner.on_bounded_lpm_state_change = self._watch_waiting_queue

    def set_admission_policy(self, policy: Optional[AdmissionPolicy]) -> None:
        self.admission_policy = policy
        self._watch_waiting_queue(self.schedule_planner.bounded_lpm_active)

    def _watch_waiting_queue(self, bounded_lpm_active: bool) -> None:
        watched = bounded_lpm_active or self.admission_policy is not None
        self.waiting_queue.set_on_leave(self._on_waiting_leave if watched else None)

    def _on_waiting_leave(self, reqs: List[Req]) -> None:
        self.schedule_planner.retire_waiting_members(reqs)
        if self.admission_policy is not None:
            self.admission_policy.on_leave(reqs)
""",
    ),
    Edit(
        SCHEDULER,
        "                self.schedule_planner.waiting_queue_prefix_matched(",
        "                self.admission_policy is not None\n"
        "                or self.schedule_planner.waiting_queue_prefix_matched(",
    ),
    after(
        SCHEDULER,
        """\
            or len(self.waiting_queue) + 1 <= self.max_queued_requests
        ):
            return False

""",
        """\
        if self.admission_policy is not None:
            if (displaced := self.admission_policy.displaced_by(recv_req)) is not None:
                self._abort_unavailable(displaced, message="The request queue is full.")
                return False

""",
    ),
    Edit(
        SCHEDULER,
        """\
    def get_new_batch_prefill(self, running_batch: ScheduleBatch) -> NextBatchPlan:
""",
        """\
    def _num_admissible_reqs(self) -> int:
        \"""For the prefill delayer, which must not expect held requests.\"""
        if self.admission_policy is None or not self.prefill_delayer:
            return len(self.waiting_queue)
        return sum(1 for _ in self.admission_policy.pending())

    def get_new_batch_prefill(self, running_batch: ScheduleBatch) -> NextBatchPlan:
        if self.admission_policy is not None:
            self.admission_policy.begin_pass()
""",
    ),
    Edit(
        SCHEDULER,
        " waiting_queue_len=len(self.waiting_queue),",
        " waiting_queue_len=self._num_admissible_reqs(),",
        places=2,
    ),
    Edit(
        SCHEDULER,
        """\
        ret, running_batch = self._get_new_batch_prefill_raw(
            prefill_delayer_single_pass=prefill_delayer_single_pass,
            running_batch=running_batch,
        )
""",
        """\
        negotiator = prefill_delayer_single_pass
        if self.admission_policy is not None and self.chunked_req is None:
            # Left alone, the delayer tells its peers that this rank has no prefill.
            negotiator = negotiator if self._num_admissible_reqs() else None
        ret, running_batch = self._get_new_batch_prefill_raw(
            prefill_delayer_single_pass=negotiator,
            running_batch=running_batch,
        )
        if self.admission_policy is not None:
            self.admission_policy.end_pass(running_batch)
""",
    ),
    Edit(
        SCHEDULER,
        """\
        for req in self.waiting_queue:
            if pending >= budget:
""",
        """\
        policy = self.admission_policy
        for req in self.waiting_queue if policy is None else policy.pending():
            if pending >= budget:
""",
    ),
    Edit(
        SCHEDULER,
        """\
        self.waiting_queue.reorder(
            self.schedule_planner.calc_priority(
                self.waiting_queue,
                running_batch.reqs,
                processed_tokens=self.processed_tokens_counter,
                bootstrap_queue=(
                    self.disagg_prefill_bootstrap_queue.queue
                    if self.disagg_prefill_bootstrap_queue is not None
                    else []
                ),
            )
        )
""",
        """\
        planner_options = dict(
            processed_tokens=self.processed_tokens_counter,
            bootstrap_queue=(
                self.disagg_prefill_bootstrap_queue.queue
                if self.disagg_prefill_bootstrap_queue is not None
                else []
            ),
        )
        if (policy := self.admission_policy) is not None:
            policy.rank(running_batch.reqs, **planner_options)
        else:
            self.waiting_queue.reorder(
                self.schedule_planner.calc_priority(
                    self.waiting_queue, running_batch.reqs, **planner_options
                )
            )
""",
    ),
    Edit(
        SCHEDULER,
        """\
            adder.chunked_req_limit = self.schedule_planner.chunked_req_limit(
                resumed_req,
                self.waiting_queue,
                adder.rem_chunk_tokens or 0,
                self.page_size,
                processed_tokens=self.processed_tokens_counter,
            )
""",
        """\
            if policy is not None:
                adder.chunked_req_limit = policy.chunked_req_limit(resumed_req, adder)
            else:
                adder.chunked_req_limit = self.schedule_planner.chunked_req_limit(
                    resumed_req,
                    self.waiting_queue,
                    adder.rem_chunk_tokens or 0,
                    self.page_size,
                    processed_tokens=self.processed_tokens_counter,
                )
""",
    ),
    Edit(
        SCHEDULER,
        """\
        bounded_active = self.schedule_planner.bounded_lpm_active
        candidates = (
            self.schedule_planner.admission_candidates(self.waiting_queue)
""",
        """\
        gate = self.admission_policy or self.schedule_planner
        bounded_active = (
            self.admission_policy is not None
            or self.schedule_planner.bounded_lpm_active
        )
        candidates = (
            gate.admission_candidates(self.waiting_queue)
""",
    ),
    Edit(SCHEDULER, "self.schedule_planner.allows_adm", "gate.allows_adm"),
    Edit(SCHEDULER, "self.schedule_planner.mark_adm", "gate.mark_adm", places=5),
]

CACHE_FACTORY = [
    before(
        "arg_groups/fields/memory.py",
        "    disable_radix_cache: A[\n",
        f"""\
    enable_mla_aware_eviction: A[
        bool,
        "{FLAG_HELP}",
    ] = False
    mla_eviction_config: A[
        Optional[str],
        "{CONFIG_HELP.replace(chr(34), chr(92) + chr(34))}",
    ] = None
""",
    ),
    before(
        "arg_groups/field_order.py",
        ")\n# fmt: on\n",
        '    "enable_mla_aware_eviction",\n    "mla_eviction_config",\n',
    ),
    after(
        "arg_groups/kv_cache_hook.py",
        "def handle_cache_compatibility(server_args: Any) -> None:\n"
        "    cfg = resolving_view(server_args)\n",
        f"""\
    if cfg.enable_mla_aware_eviction or cfg.mla_eviction_config is not None:
        {OURS} import api as mla_eviction

        mla_eviction.check_args(cfg)
""",
    ),
    before(
        "mem_cache/registry.py",
        "    cache = (cache_class or UnifiedRadixCache)(params)\n",
        f"""\
    if cache_class is None and get_memory().enable_mla_aware_eviction:
        {OURS} import api as mla_eviction

        cache_class = mla_eviction.cache_class(ctx)
""",
    ),
]

CENSUS = [
    before(
        SCHEDULER,
        "\n    def init_gc_controller(self) -> None:\n",
        f"""\
        self.mla_eviction = None
        if get_memory().enable_mla_aware_eviction:
            {OURS} import api as mla_eviction

            self.mla_eviction = mla_eviction.attach(self)
""",
    ),
    after(
        SCHEDULER,
        '"""Idle housekeeping: guard, check, metrics, reset, sleep."""\n',
        "        if self.mla_eviction is not None:\n"
        "            self.mla_eviction.on_idle()\n",
    ),
    after(
        STATE,
        "            contribute(state)\n",
        "        if self.scheduler.mla_eviction is not None:\n"
        "            self.scheduler.mla_eviction.add_to_state(state)\n",
    ),
    after(
        STATE,
        "        handlers = self._update_handlers()\n",
        "        if self.scheduler.mla_eviction is not None:\n"
        "            self.scheduler.mla_eviction.add_update_handlers(handlers)\n",
    ),
    before(
        CANARY,
        "from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool\n",
        f"{OURS}.canary import MLA_POOLS, attach_mla\n",
    ),
    after(
        CANARY,
        "    DeepSeekV4TokenToKVPool: attach_dsv4,\n",
        "    **dict.fromkeys(MLA_POOLS, attach_mla),\n",
    ),
]

CLOCK = [
    after(
        SCHEDULER,
        "            local_reqs = self._poll_timeout_aborts()\n",
        "            if self.mla_eviction is not None:\n"
        "                local_reqs += self.mla_eviction.clock.due_ticks()\n",
    )
]

PLACEMENT = [
    after(
        SCHEDULER,
        '        result_dict["hicache_object_layout"] = self._hicache_l3_layout()\n',
        "        if self.mla_eviction is not None:\n"
        "            self.mla_eviction.placement.add_to_init_info(result_dict)\n",
    ),
    after(
        "managers/data_parallel_controller.py",
        "        self.init_dispatcher()\n",
        f"""\
        if server_args.enable_mla_aware_eviction:
            {OURS} import api as mla_eviction

            mla_eviction.attach_controller(self)
""",
    ),
]
