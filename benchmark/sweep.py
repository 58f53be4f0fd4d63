"""Random sweeps, which look for traffic on which we do worse than stock."""

from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from benchlib import cli
from benchlib.settings import DEEPSEEK_V3
from benchlib.workloads import closed_loop, open_loop

from sglang_mla_eviction.admission import (
    controller,
    default_bound,
    waiting_request,
    working_set,
)
from sglang_mla_eviction.tools.replay import run as replay
from sglang_mla_eviction.tools.replay.playback import slots_needed
from sglang_mla_eviction.tools.replay.scenario import POLICIES, HostTier, ReplayScenario
from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.tools.simulate import run as simulate
from sglang_mla_eviction.tools.workers import run_in_workers

WORST_SHOWN, PAGE = 5, 64
PLACEMENT_ALONE = '{"admission": false}'
CONSTANT_RANGES = {
    (waiting_request, "_WARM_SHARE"): (0.6, 0.875),
    (controller, "_SMALL_SHARE"): (0.0625, 0.25),
    (controller, "_MIN_RETURNING_SHARE"): (0.125, 0.5),
    (working_set, "_MAX_DELAYED_REQUESTS"): (4, 16),
    (controller, "_HEADROOM_SHARE"): (0.0625, 0.25),
    (controller, "_SHARE_OF_STOCKS_WAIT"): (0.25, 1),
    (working_set, "_PAUSES_REMEMBERED"): (16, 64),
    (default_bound, "_GAIN_EXPONENT"): (4, 16),
}


class EvictionGain(NamedTuple):
    # Of prefill FLOPs saved: ours, less LRU's.
    points: float
    lru_pct: float
    seed: int
    description: str


def against_lru(seed, requests, with_host=False) -> EvictionGain:
    """With a host, the mix's pool is what both tiers hold. Odd seeds write back."""
    description, trace, pool_tokens = open_loop.mix(seed, requests)
    host = None
    if with_host:
        largest = max(slots_needed(request, PAGE) for request in trace.requests)
        joint_tokens, pool_tokens = pool_tokens, max(pool_tokens // 3, largest + PAGE)
        host = HostTier(joint_tokens, "write_through")
        if seed % 2:
            host = HostTier(joint_tokens - pool_tokens, "write_back")
        description += f"; {host.write_policy}"
    given = {"trace": trace, "pool_tokens": pool_tokens, "host": host}
    scenarios = [
        ReplayScenario(model_path=DEEPSEEK_V3, policy=POLICIES[name], **given)
        for name in ("ours", "lru")
    ]
    ours, lru = (replay.run_here(each).flops_saved_pct for each in scenarios)
    return EvictionGain(ours - lru, lru, seed, description)


def eviction(*, first_seed=0, mixes=200, requests=1200, host=False, jobs=None):
    """Replays random mixes against LRU, or with --host against stock HiCache."""
    seeds = range(first_seed, first_seed + mixes)
    replay.warm_up(DEEPSEEK_V3)
    gains = run_in_workers(lambda s, _: against_lru(s, requests, host), seeds, jobs)
    points = np.array([gain.points for gain in gains])
    spread = [*np.percentile(points, (0, 5, 25, 50, 75, 100)), points.mean()]
    header = ["Worst", "5%", "25%", "Median", "75%", "Best", "Mean"]
    print(format_table(header, [[f"{value:+.2f}" for value in spread]]))
    under = (f"{(points < -gap).sum()} by over {gap}" for gap in (0, 0.5, 1))
    print(f"\nOf {len(points)} mixes, LRU is ahead in {', '.join(under)}.\n")
    rows = (
        [str(gain.seed), f"{gain.points:+.2f}", f"{gain.lru_pct:.2f}", gain.description]
        for gain in sorted(gains)[:WORST_SHOWN]
    )
    print(format_table(["Seed", "Points", "LRU saves", "Mix"], rows))


class Gain(NamedTuple):
    seed: int
    description: str
    # Under each of the settings that we are compared with.
    stocks: tuple[simulate.SimulationResult, ...]
    ours: simulate.SimulationResult

    def stock(self, figure: str) -> float:
        """The best of any setting, for this figure."""
        best = max if "_per_" in figure else min
        return best(getattr(result, figure) for result in self.stocks)

    def ratio(self, figure: str) -> float:
        return getattr(self.ours, figure) / self.stock(figure)

    def __str__(self) -> str:
        return (
            f"{self.seed}: turns a minute {self.ratio('turns_per_min'):.2f}, output "
            f"{self.ratio('output_tokens_per_s_per_gpu'):.2f}, turn "
            f"{self.ratio('turn_s'):.2f}, p99 {self.ratio('first_token_p99_s'):.2f}, "
            f"broken {self.stock('broken_sessions')} -> {self.ours.broken_sessions}, "
            f"failed {self.stock('failed_sessions')} -> {self.ours.failed_sessions} "
            f"({self.description})"
        )


def against_stock(
    seeds, requests, config=None, jobs=None, mix=closed_loop.mix, methods=("auto",)
):
    """`methods` are the values of --load-balance-method that stock runs with."""
    mixes = [mix(seed, requests) for seed in seeds]
    runs = [
        scenario
        for _, base in mixes
        for scenario in (
            *(base.replace(routing=method) for method in methods),
            base.with_plugin(config),
        )
    ]
    results = iter(simulate.run(runs, jobs))
    return [
        Gain(seed, description, tuple(next(results) for _ in methods), next(results))
        for seed, (description, _) in zip(seeds, mixes, strict=True)
    ]


def summarize(gains, verbose):
    def row(name, figure, chosen=gains):
        ratios = [gain.ratio(figure) for gain in chosen]
        spread = np.percentile(ratios, (0, 5, 25, 50, 75, 95, 100))
        return [name, str(len(chosen)), *(f"{ratio:.2f}" for ratio in spread)]

    small = [gain for gain in gains if gain.ratio("turns_per_min") < 1.1]
    rows = [
        row("Turns a minute", "turns_per_min"),
        row("Output tokens a second", "output_tokens_per_s_per_gpu"),
        row("Mean turn", "turn_s"),
        row("p99 first token", "first_token_p99_s"),
        row("The same, with under 10% gained", "first_token_p99_s", small or gains),
    ]
    header = ["Least", "5%", "25%", "Median", "75%", "95%", "Most"]
    print(format_table(["Ours / stock", "Mixes", *header], rows), end="\n\n")
    for name, key in (("Failed", "failed_sessions"), ("Midway", "broken_sessions")):
        stock = sum(gain.stock(key) for gain in gains)
        ours = sum(getattr(gain.ours, key) for gain in gains)
        print(f"{name}: {stock} under stock, and {ours} with the flag.")
    gains = sorted(gains, key=lambda gain: gain.ratio("turns_per_min"))
    print("The worst first:", *(gains if verbose else gains[:WORST_SHOWN]), sep="\n")


def admission(
    *, first_seed=0, mixes=100, requests=300, config=None, verbose=False, jobs=None
):
    """Simulates random closed-loop mixes on one rank, without and with the flag."""
    seeds = range(first_seed, first_seed + mixes)
    summarize(against_stock(seeds, requests, config, jobs), verbose)


def placement(
    *,
    first_seed=0,
    mixes=100,
    requests=200,
    config=PLACEMENT_ALONE,
    verbose=False,
    jobs=None,
):
    """Simulates random mixes on two to eight ranks. Each figure is compared with the
    better of `round_robin` and `total_tokens`."""
    seeds, methods = (
        range(first_seed, first_seed + mixes),
        ("round_robin", "total_tokens"),
    )
    gains = against_stock(seeds, requests, config, jobs, closed_loop.rank_mix, methods)
    summarize(gains, verbose)


def constants(seeds, *, requests=300, jobs=None):
    """Lowers and raises each of admission's constants, on the mixes of some seeds."""
    mixes = [closed_loop.mix(seed, requests) for seed in seeds]

    def turns_per_min(task, progress):
        scenario, change = task
        if change:
            setattr(*change)
        return simulate.run_here(scenario, progress).turns_per_min

    changes = [(*c, value) for c, tried in CONSTANT_RANGES.items() for value in tried]
    scenarios = [mix.scenario.with_plugin() for mix in mixes]
    tasks = [(each, change) for change in (None, *changes) for each in scenarios]
    results = np.reshape(run_in_workers(turns_per_min, tasks, jobs), (-1, len(mixes)))
    usual, *means = map(geometric_mean, results)
    shifts = (f"{mean / usual - 1:+.1%}" for mean in means)
    rows = (
        [f"`{name}`", f"{getattr(module, name):g}", f"{low:g} to {high:g}"]
        + [next(shifts), next(shifts)]
        for (module, name), (low, high) in CONSTANT_RANGES.items()
    )
    header = ["Constant", "Value", "Tried", "Turns a minute: low", "high"]
    print(format_table(header, rows))


if __name__ == "__main__":
    cli.main(
        eviction,
        admission,
        placement,
        constants,
        config={"help": "our config, as JSON"},
    )
