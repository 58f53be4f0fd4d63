"""The savings metrics and the recording, as features of a running server.

Only the first rank of a cache runs them, since the others see the same requests.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from sglang.srt.runtime_context import get_parallel

from .. import events
from ..feature import CacheFeature
from .recorder import Recorder
from .savings import SavingsMetrics

if TYPE_CHECKING:
    from ..runtime import Runtime


class Savings(CacheFeature):
    name, is_replicated = "savings", False

    def __init__(self, runtime: Runtime):
        super().__init__(runtime, runtime.is_first_rank and runtime.metrics is not None)

    def start(self) -> None:
        assert self.runtime.metrics is not None
        with self.guarded():
            self.subscribe(SavingsMetrics(self.cache, self.runtime.metrics).handlers())


class Recording(CacheFeature):
    name, is_replicated = "recording", False

    def __init__(self, runtime: Runtime):
        is_wanted = runtime.config.record_dir is not None
        super().__init__(runtime, runtime.is_first_rank and is_wanted)
        self._recorder: Recorder | None = None

    def obstacle(self) -> str | None:
        recorder = self._recorder
        return super().obstacle() if recorder is None else recorder.why_stopped

    def start(self) -> None:
        """Raises ValueError if the folder cannot be written to."""
        config, parallel = self.runtime.config, get_parallel()
        assert config.record_dir is not None
        self._recorder = Recorder(
            self.cache,
            Path(config.record_dir),
            config.record_max_mb << 20,
            parallel.dp_rank or parallel.attn_dp_rank,
        )
        self.subscribe(self._recorder.handlers())
        # The writer's thread may have stopped it since the last request.
        self.subscribe({events.RequestAdmitted: lambda _: self.refresh()})
