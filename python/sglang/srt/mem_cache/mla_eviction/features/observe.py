"""The savings metrics and the recording, as features of a running server.

Only the first rank of a cache runs them, since the others see the same requests.
"""

from __future__ import annotations

from pathlib import Path

from sglang.srt.runtime_context import get_parallel

from .. import events
from ..observe.recorder import Recorder
from ..observe.savings import SavingsMetrics
from .context import CacheFeature, FeatureContext


class Savings(CacheFeature):
    name, is_replicated = "savings", False

    def __init__(self, context: FeatureContext):
        super().__init__(context, context.is_first_rank and context.metrics is not None)

    def start(self) -> None:
        assert self.context.metrics is not None
        with self.catching_bugs():
            self.subscribe(SavingsMetrics(self.cache, self.context.metrics).handlers())


class Recording(CacheFeature):
    name, is_replicated = "recording", False

    def __init__(self, context: FeatureContext):
        is_wanted = context.config.record_dir is not None
        super().__init__(context, context.is_first_rank and is_wanted)
        self._recorder: Recorder | None = None

    def obstacle(self) -> str | None:
        recorder = self._recorder
        return super().obstacle() if recorder is None else recorder.why_stopped

    def start(self) -> None:
        """Raises ValueError if the folder cannot be written to."""
        config, parallel = self.context.config, get_parallel()
        assert config.record_dir is not None
        self._recorder = Recorder(
            self.cache,
            Path(config.record_dir),
            config.record_max_mb << 20,
            parallel.dp_rank or parallel.attn_dp_rank,
        )
        self.subscribe(self._recorder.handlers())
        # The writer thread may have stopped the recording since the last request.
        self.subscribe({events.RequestAdmitted: lambda _: self.refresh()})
