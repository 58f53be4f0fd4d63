"""The text of `validate`."""

from . import Json
from .tables import format_table

SIDES = ("baseline", "patched")
_FIGURES = ("pool_tokens", "prompt_tokens", "cached_tokens", "evicted_tokens")


def describe(report: Json) -> str:
    table = format_table(
        ["", *SIDES],
        ([name, *(f"{report[side][name]:,}" for side in SIDES)] for name in _FIGURES),
    )
    counts = (
        "Of {requests} outputs, {identical} are identical, {near_ties} diverge at a "
        "near tie and {mismatches} differ."
    )
    failures = " ".join(report["failures"])
    verdict = "PASSED" if report["passed"] else f"FAILED: {failures}"
    return f"{table}\n\n{counts.format(**report)}\n{verdict}"
