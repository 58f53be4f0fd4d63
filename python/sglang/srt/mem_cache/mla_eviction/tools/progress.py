"""Progress on stderr, for work that turns out to be long."""

import multiprocessing
import sys

from tqdm import tqdm


class _Bar(tqdm):
    # No monitor thread, which could hold a lock while a worker is forked.
    monitor_interval = 0


def progress_bar(label: str, total: float) -> tqdm:
    """Returns a bar that appears after 1 s on a terminal, or after 10 s in a log."""
    terminal = sys.stderr.isatty()
    return _Bar(
        desc=label,
        total=total,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
        delay=1 if terminal else 10,
        mininterval=0.5 if terminal else 10,
        miniters=0,
        smoothing=0,
        # A worker would draw over its parent's bar.
        disable=multiprocessing.parent_process() is not None,
        leave=not terminal,
    )
