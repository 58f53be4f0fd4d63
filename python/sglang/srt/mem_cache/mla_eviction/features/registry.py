"""The features that a scheduler has, in the order in which they start."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .admission import Admission
from .census import Census, PoolGauges
from .eviction import Eviction
from .hints import Hints
from .host_sharing import HostSharing
from .keep_alive import KeepAliveStatus
from .observe import Recording, Savings
from .placement import PlacementStatus
from .storage import Storage

if TYPE_CHECKING:
    from .base import Feature
    from .context import FeatureContext

FEATURES: tuple[Callable[[FeatureContext], Feature], ...] = (
    Eviction,
    # Hints replace the prefix history, so they start before the features that read it.
    Hints,
    HostSharing,
    Storage,
    Admission,
    KeepAliveStatus,
    PlacementStatus,
    PoolGauges,
    Census,
    Savings,
    Recording,
)
