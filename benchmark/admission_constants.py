"""Lowers and raises each of admission's constants, on some loads of the hunt."""

import argparse
from statistics import geometric_mean

from admission_hunt import cells

from sglang_mla_eviction.admission import controller as gate
from sglang_mla_eviction.admission import reuse_intervals as returns
from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.tools.simulate.run import _serve
from sglang_mla_eviction.tools.workers import run_cells

RANGES = {
    (gate, "_WARM_SHARE"): (0.6, 0.875),
    (gate, "_PARTLY_WARM_SHARE"): (0.125, 0.5),
    (gate, "_SMALL_SHARE"): (0.0625, 0.25),
    (gate, "_PASSING_SHARE"): (0.5, 1),
    (gate, "_LEAST_RETURNING_SHARE"): (0.125, 0.5),
    (gate, "_MOST_DELAYED"): (4, 16),
    (gate, "_HEADROOM_SHARE"): (0.0625, 0.25),
    (gate, "_CACHES_REMEMBERED"): (1, 4),
    (returns, "_CONTEXTS_REMEMBERED"): (8, 32),
    (returns, "_MOST"): (0.35, 0.65),
    (returns, "_LIKELY"): (0.0625, 0.25),
    (returns, "_DOUBT_CONTEXTS"): (1, 4),
    (returns, "_TRIAL_SHARE"): (0.0625, 0.25),
    (returns, "_ABSENCES_TO_DOUBT"): (1, 4),
}


def turns_per_min(run, progress):
    cell, constant, value = run
    if constant is not None:
        setattr(*constant, value)
    return _serve(cell, progress).turns_per_min


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="+")
    loads = [cells(seed, 300)[1] for seed in parser.parse_args().seeds]
    changes = [(None, None), *((c, value) for c in RANGES for value in RANGES[c])]
    results = run_cells(turns_per_min, [(cell, *c) for c in changes for cell in loads])
    usual, *means = (
        geometric_mean(results[start : start + len(loads)])
        for start in range(0, len(results), len(loads))
    )
    rows = (
        [f"`{name}`", f"{getattr(module, name):g}", f"{low:g} to {high:g}"]
        + [f"{mean / usual - 1:+.1%}" for mean in means[2 * row : 2 * row + 2]]
        for row, ((module, name), (low, high)) in enumerate(RANGES.items())
    )
    header = ["Constant", "Value", "Tried", "Turns a minute: low", "high"]
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
