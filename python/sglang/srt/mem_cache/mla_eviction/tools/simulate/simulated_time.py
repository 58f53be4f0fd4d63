"""Simulated time."""

import math
import time


class SimulatedTime:
    """Seconds since the first request could be sent."""

    now_s = 0.0

    def replace_real_time(self) -> None:
        """For SGLang's timeouts and aging. Each clock goes on from where it stood."""
        for name in ("monotonic", "perf_counter", "time"):
            self._replace(name, math.ceil(getattr(time, name)()))

    def _replace(self, name: str, start_s: int) -> None:
        setattr(time, name, lambda: start_s + self.now_s)
        setattr(time, f"{name}_ns", lambda: start_s * 10**9 + round(self.now_s * 1e9))
