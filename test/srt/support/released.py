"""The folders of the files that each release wrote."""

from pathlib import Path

RELEASES = [
    Path(__file__).parents[1] / "released" / commit
    for commit in ("8079496", "edd992b", "aa5f7f5", "1aaaffc")
]
FIRST, SECOND, *_ = RELEASES
