"""What each commit holds."""

from typing import NamedTuple

import edits
from edits import Edit


class Part(NamedTuple):
    message: str
    source: tuple[str, ...]
    tests: tuple[str, ...]
    test_helpers: tuple[str, ...] = ()
    docs: tuple[str, ...] = ()
    edits: tuple[Edit, ...] = ()
    # Names that this commit brings into the SHARED files. Until then, the generator
    # leaves out each statement that has one.
    names: tuple[str, ...] = ()


SHARED = ("api.py", "assembly.py", "config.py", "harness.py")
# The modules that are not in our own folder there.
MOVED = {
    "extension.victim_choice": "sglang.srt.mem_cache.victim_choice",
    "extension.admission_policy": "sglang.srt.managers.admission_policy",
    "sim.driver": "sglang.test.mla_eviction.driver",
    "sim.hicache": "sglang.test.mla_eviction.hicache",
}
PAGES = {
    "design.md": "mla_aware_eviction",
    "census.md": "mla_latent_census",
    "admission.md": "mla_admission",
    "hints.md": "mla_retention_hints",
    "placement.md": "mla_placement",
}
# It needs the replay tool, which stays in our package.
NOT_UPSTREAM = {"test_the_lru_policy_keeps_stocks_victims_and_its_shadow_follows_them"}


def policy(*names: str) -> tuple[str, ...]:
    return tuple(f"policy/{name}.py" for name in names)


def admission(*names: str) -> tuple[str, ...]:
    return tuple(f"admission/{name}.py" for name in names)


SERIES = (
    Part(
        """[Feat] Add hooks for choosing victims and who may be admitted

A subclass of the unified radix cache can name its victims on the device and on
the host. An AdmissionPolicy can leave waiting requests out of a prefill pass.
Nothing uses either yet, and the scheduler decides as before.""",
        source=("extension/victim_choice.py", "extension/admission_policy.py"),
        tests=("test_victim_choice.py",),
        test_helpers=("sim/driver.py", "sim/hicache.py", "inputs.py"),
        edits=(*edits.VICTIM_HOOKS, *edits.ADMISSION_HOOKS),
    ),
    Part(
        """[Feat] mem_cache: learn which prefixes come back, and when

A history of block hashes outlives eviction, and a hazard model is fitted to it
online. This code imports neither SGLang nor torch.""",
        source=(
            "__init__.py",
            *policy("__init__", "ages", "cost", "features", "hazard", "history"),
            *policy("learned", "samples", "scorer", "segments"),
        ),
        tests=("test_reuse.py",),
    ),
    Part(
        """[Feat] mem_cache: order victims by the prefill that they would save

The policy follows a cache through its events, and ranks the leaves. While an
estimate of LRU is ahead, it hands a share of the cache over to LRU's order.""",
        source=(
            *("capacity.py", "config.py", "events.py"),
            *policy("eviction", "holds", "leaves", "ledger", "lru_estimate", "net"),
            *policy("order", "ranking", "residency"),
        ),
        tests=("test_policy.py",),
    ),
    Part(
        """[Feat] mem_cache: work out an MLA token's bytes and prefill FLOPs

The bytes come from the pool and the FLOPs from the model's config, for dense,
sparse, compressed and hybrid attention.""",
        source=("flops.py", "latent.py"),
        tests=("test_latent.py",),
    ),
    Part(
        """[Feat] mem_cache: add --enable-mla-aware-eviction

With the flag, the cache factory builds MLARadixCache, which evicts by learned
reuse times recompute cost on the unified tree. It is off by default.""",
        source=(
            *("api.py", "factory.py", "feature.py", "metrics.py", "ranks.py"),
            *("radix_cache.py", "cache/*.py"),
        ),
        tests=("test_radix_cache.py",),
        test_helpers=("harness.py",),
        docs=("design.md",),
        edits=(*edits.CACHE_FACTORY,),
    ),
    Part(
        """[Feat] mem_cache: size the latent KV on the device

With MLA-aware eviction on, a Triton kernel sizes the running requests' latents
for /metrics. /set_internal_state switches the policy on and off, and starts an
audit of page ownership. The KV canary learns MLA pools.""",
        source=("assembly.py", "canary.py", "switch.py", "census/*.py"),
        tests=("test_census_kernel.py",),
        docs=("census.md",),
        edits=(*edits.CENSUS,),
        names=("attach", "Parts", "census_backend", "Metrics", "private_metrics"),
    ),
    Part(
        """[Feat] scheduler: decide when a new context would thrash the cache

The gate is told of requests and of time, and says who may go. It knows nothing
of the scheduler, and nothing calls it yet.""",
        source=admission("__init__", "gate", "line", "meter", "returns", "room"),
        tests=("test_gate.py",),
    ),
    Part(
        """[Feat] scheduler: hold back contexts that would thrash the cache

With "admission": true in --mla-eviction-config, the gate becomes the scheduler's
admission policy. Warm turns and short requests go first, and "max_hold_s" bounds
the others' wait. It is off by default, and /set_internal_state switches it.""",
        source=(
            "clock.py",
            *admission("adapter", "conflicts", "control", "cut_ins", "gated_queue"),
            *admission("hold_metrics", "prefixes"),
        ),
        tests=("test_waiting_prefixes.py",),
        docs=("admission.md",),
        edits=(*edits.CLOCK,),
        names=(
            *("admission", "max_hold_s", "LONGEST_HOLD_S", "check_admission"),
            *("Admission", "Clock", "clock"),
        ),
    ),
    Part(
        """[Feat] mem_cache: show what MLA-aware eviction saves, and take hints

/metrics compares the prefill saved with what LRU would save. The traffic can be
recorded as keyed block hashes, and clients can say how long a context is worth
keeping.""",
        source=(
            *("hints/*.py", "observe/*.py"),
            *("traces/__init__.py", "traces/lengths.py", "traces/recording.py"),
        ),
        tests=("test_hints.py", "test_observers.py"),
        docs=("hints.md",),
        names=(
            *("hints", "record_dir", "record_max_mb", "_start_hints"),
            *(
                "_start_observers",
                "HintListener",
                "Evidence",
                "Recorder",
                "log_failure",
            ),
        ),
    ),
    Part(
        """[Feat] dp: send each request to the rank that has its context

With "placement": true in --mla-eviction-config, the data-parallel controller
keeps a conversation on its rank, and gives a new one to the rank with the most
room. It is off by default, and /set_internal_state switches it.""",
        source=("placement/*.py",),
        tests=("test_placer.py",),
        docs=("placement.md",),
        edits=(*edits.PLACEMENT,),
        names=("placement", "PlacementStatus", "attach_controller"),
    ),
)
