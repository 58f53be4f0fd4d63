"""Hunts for loads on which admission does harm, on the real Scheduler in simulated
time. Each figure is ours over stock's."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from admission_mixes import mix

from sglang_mla_eviction.tools.cli.options import number
from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.tools.simulate.run import Cell, Result, both_sides, simulate
from sglang_mla_eviction.tools.simulate.server import Setup

DENSE, SPARSE = (
    str(Path(__file__).parent / name) for name in ("deepseek-v3", "glm-5.2")
)
ADMISSION = '{"admission": true}'
PERCENTILES = {
    "Least": 0,
    "5%": 5,
    "25%": 25,
    "Median": 50,
    "75%": 75,
    "95%": 95,
    "Most": 100,
}


class Outcome(NamedTuple):
    seed: int
    description: str
    stock: Result
    ours: Result

    def ratio(self, figure: str) -> float:
        return getattr(self.ours, figure) / getattr(self.stock, figure)

    def __str__(self) -> str:
        sides = self.stock, self.ours
        return (
            f"{self.seed}: turns a minute {self.ratio('turns_per_min'):.2f}, turn "
            f"{self.ratio('turn_s'):.2f}, p99 {self.ratio('first_token_p99_s'):.2f}, "
            f"broken {' -> '.join(str(side.broken_sessions) for side in sides)}, "
            f"failed {' -> '.join(str(side.failed_sessions) for side in sides)} "
            f"({self.description})"
        )


def cells(seed: int, requests: int, config: str = ADMISSION) -> list[Cell]:
    drawn = mix(seed, requests)
    setup = Setup(
        trace=drawn.trace,
        pool_tokens=drawn.pool_tokens,
        load=drawn.load,
        flags=drawn.flags,
    )
    return both_sides(Cell(setup, SPARSE if drawn.is_sparse else DENSE), config)


def hunt(seeds, requests: int, config: str = ADMISSION) -> list[Outcome]:
    results = simulate([c for seed in seeds for c in cells(seed, requests, config)])
    pairs = zip(seeds, results[::2], results[1::2], strict=True)
    return [
        Outcome(seed, mix(seed, requests).description, *both) for seed, *both in pairs
    ]


def report(outcomes: list[Outcome]) -> str:
    def row(name, figure, chosen):
        ratios = np.percentile(
            [o.ratio(figure) for o in chosen], [*PERCENTILES.values()]
        )
        return [name, str(len(chosen)), *(f"{ratio:.2f}" for ratio in ratios)]

    no_gain = [o for o in outcomes if o.ratio("turns_per_min") < 1.1]
    rows = [
        row("Turns a minute", "turns_per_min", outcomes),
        row("Mean turn", "turn_s", outcomes),
        row("p99 first token", "first_token_p99_s", outcomes),
        row(
            "The same, with under 10% gained", "first_token_p99_s", no_gain or outcomes
        ),
    ]
    worst = sorted(outcomes, key=lambda outcome: outcome.ratio("turns_per_min"))[:5]
    lost = (
        f"{name}: {sum(getattr(o.stock, key) for o in outcomes)} under stock, and "
        f"{sum(getattr(o.ours, key) for o in outcomes)} with admission."
        for name, key in (("Failed", "failed_sessions"), ("Midway", "broken_sessions"))
    )
    table = format_table(["Ours / stock", "Loads", *PERCENTILES], rows)
    return "\n".join([table, "", *lost, "The worst:", *map(str, worst)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--loads", type=number(int, 1), default=100)
    parser.add_argument("--requests", type=number(int, 50), default=300)
    parser.add_argument("--config", default=ADMISSION)
    parser.add_argument("--all", action="store_true", help="print each load's line")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.loads)
    outcomes = hunt(seeds, options.requests, options.config)
    print(*outcomes[: options.all * len(outcomes)], report(outcomes), sep="\n")


if __name__ == "__main__":
    main()
