"""What each patch holds. Its edits do in place what the plugin's hooks do."""

from typing import NamedTuple

from sglang_mla_eviction.config import CONFIG_HELP, FLAG_HELP


class Edit(NamedTuple):
    path: str  # under python/sglang/srt
    old: str
    new: str


class Part(NamedTuple):
    message: str
    # Names that this patch brings into the SHARED files. Until then, the generator
    # leaves out each statement that has one.
    names: list[str]
    source: list[str]
    test_helpers: list[str]
    tests: dict[str, str]  # with the line that registers each for CI
    docs: dict[str, str]
    edits: list[Edit]


def after(path: str, anchor: str, lines: str) -> Edit:
    return Edit(path, anchor, anchor + lines)


def before(path: str, anchor: str, lines: str) -> Edit:
    return Edit(path, anchor, lines + anchor)


SHARED = ("api.py", "assembly.py", "config.py")
OURS = "from sglang.srt.mem_cache.mla_eviction"
CPU_CI = 'register_cpu_ci(est_time=20, suite="base-a-test-cpu")'
GPU_CI = 'register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")'
HOOK = "arg_groups/kv_cache_hook.py"
REGISTRY = "mem_cache/registry.py"
LPM = "managers/schedule_policies/bounded_lpm.py"
SCHEDULER = "managers/scheduler.py"
STATE = "managers/scheduler_components/internal_state.py"
CANARY = "kv_canary/pool_patcher/api.py"

POLICY = Part(
    message="""[Feat] mem_cache: add MLA-aware eviction

With --enable-mla-aware-eviction the cache factory builds MLARadixCache, which
evicts by learned reuse times recompute cost on the unified tree. It is off by
default, and then nothing changes.""",
    names=[],
    source=[
        "__init__.py",
        "capacity.py",
        "events.py",
        "factory.py",
        "flops.py",
        "latent.py",
        "radix_cache.py",
        "cache/*.py",
        "policy/*.py",
    ],
    test_helpers=[
        "python/sglang/srt/mem_cache/mla_eviction/sim/driver.py",
        "test/srt/harness.py",
    ],
    tests={"test_policy.py": CPU_CI, "test_radix_cache.py": CPU_CI},
    docs={"design.md": "mla_aware_eviction"},
    edits=[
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
            HOOK,
            "def handle_cache_compatibility(server_args: Any) -> None:\n"
            "    cfg = resolving_view(server_args)\n",
            f"""\
    if cfg.enable_mla_aware_eviction or cfg.mla_eviction_config is not None:
        {OURS} import api as mla_eviction

        mla_eviction.check_args(cfg)
""",
        ),
        before(
            REGISTRY,
            "    cache = (cache_class or UnifiedRadixCache)(params)\n",
            f"""\
    if cache_class is None and get_memory().enable_mla_aware_eviction:
        {OURS} import api as mla_eviction

        cache_class = mla_eviction.cache_class(ctx)
""",
        ),
        Edit(
            LPM,
            "        if type(cache) not in (RadixCache, UnifiedRadixCache):\n",
            "        is_stock = type(cache) in (RadixCache, UnifiedRadixCache)\n"
            '        if not (is_stock or getattr(cache, "has_stock_tree", False)):\n',
        ),
    ],
)

CENSUS = Part(
    message="""[Feat] mem_cache: size the latent KV on the device

With MLA-aware eviction on, a Triton kernel sizes the running requests' latents
for /metrics. /set_internal_state switches the policy on and off, and starts an
audit of page ownership. The KV canary learns MLA pools.""",
    names=["attach", "Parts", "census_backend"],
    source=["canary.py", "metrics.py", "switch.py", "census/*.py"],
    test_helpers=[],
    tests={"test_census_kernel.py": f"{CPU_CI}\n{GPU_CI}"},
    docs={"census.md": "mla_latent_census"},
    edits=[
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
        Edit(
            "kv_canary/radix_cache_walker.py",
            "    if type(radix_cache) is not UnifiedRadixCache:\n",
            "    is_stock = type(radix_cache) is UnifiedRadixCache\n"
            '    if not (is_stock or getattr(radix_cache, "has_stock_tree", False)):\n',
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
    ],
)

ADMISSION = Part(
    message="""[Feat] scheduler: hold back contexts that would thrash the cache

With "admission": true in --mla-eviction-config, a new context waits while it
would displace contexts that are about to return. Warm turns and short requests
go first, and every wait is bounded. It is off by default, and /set_internal_state
switches it on a running server.""",
    names=[
        *("admission", "max_hold_s", "LONGEST_HOLD_S", "check_admission"),
        *("AdmissionControl", "Clock", "clock"),
    ],
    source=["clock.py", "admission/*.py"],
    test_helpers=[],
    tests={"test_gate.py": CPU_CI},
    docs={"admission.md": "mla_admission"},
    edits=[],
)

OBSERVERS = Part(
    message="""[Feat] mem_cache: show what MLA-aware eviction saves, and take hints

/metrics compares the prefill saved with what LRU would save. The traffic can be
recorded as keyed block hashes, and clients can say how long a context is worth
keeping.""",
    names=[
        *("hints", "record_dir", "record_max_mb", "_start_hints", "_start_observers"),
        *("HintListener", "Evidence", "Recorder", "log_failure"),
    ],
    source=[
        *("hints/*.py", "observe/*.py"),
        *("traces/__init__.py", "traces/lengths.py", "traces/recording.py"),
    ],
    test_helpers=[],
    tests={},
    docs={"hints.md": "mla_retention_hints"},
    edits=[],
)

PLACEMENT = Part(
    message="""[Feat] dp: send each request to the rank that has its context

With "placement": true in --mla-eviction-config, the data-parallel controller
keeps a conversation on its rank, and gives a new one to the rank with the most
room. It is off by default, and /set_internal_state switches it.""",
    names=["placement", "PlacementSwitch", "attach_controller"],
    source=["placement/*.py"],
    test_helpers=[],
    tests={"test_placer.py": CPU_CI},
    docs={"placement.md": "mla_placement"},
    edits=[
        after(
            "managers/data_parallel_controller.py",
            "        self.init_dispatcher()\n",
            f"""\
        if server_args.enable_mla_aware_eviction:
            {OURS} import api as mla_eviction

            mla_eviction.attach_controller(self)
""",
        )
    ],
)

SERIES = (POLICY, CENSUS, ADMISSION, OBSERVERS, PLACEMENT)
