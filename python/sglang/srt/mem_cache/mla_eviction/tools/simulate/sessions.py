"""The dependencies between a trace's requests: which turns wait for which."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..traces.trace import TraceRequest


def trees_of(requests: Sequence[TraceRequest]) -> list[list[int]]:
    """Groups the indices of each session's turns with those of its sub-agents."""
    trees: dict[int, list[int]] = {}
    for index, request in enumerate(requests):
        root = request.session if request.parent is None else request.parent
        if root is not None:
            trees.setdefault(root, []).append(index)
    return list(trees.values())


def waits_of(tree: Sequence[TraceRequest]) -> list[list[int]]:
    """Returns, for each turn of a tree, the positions of the turns that must end first.

    A sub-agent starts after the parent's preceding turn ends, and runs alongside the
    parent. The parent's first turn after the sub-agent's last turn waits for that last
    turn.
    """
    ends = {request.session: place for place, request in enumerate(tree)}
    latest: dict[int | None, int] = {}
    ended: defaultdict[int | None, list[int]] = defaultdict(list)
    waits = []
    for place, request in enumerate(tree):
        before = latest.get(request.session, latest.get(request.parent))
        waits.append([*([] if before is None else [before]), *ended[request.session]])
        ended[request.session].clear()
        latest[request.session] = place
        if request.parent is not None and ends[request.session] == place:
            ended[request.parent].append(place)
    return waits
