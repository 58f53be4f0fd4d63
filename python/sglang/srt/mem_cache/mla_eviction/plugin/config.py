"""The config keys that only the package has, for recording and for hints."""

from typing import Annotated

import msgspec

from ..admission.config import AdmissionConfig


class PluginConfig(AdmissionConfig, frozen=True):
    record_dir: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    record_max_mb: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] = 1024
    # Lets clients say how long their contexts are worth keeping.
    hints: bool = False
