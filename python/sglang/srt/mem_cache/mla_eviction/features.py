"""The features that a scheduler has, in the order in which they start."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .admission.feature import Admission
from .census.feature import Census, PoolGauges
from .eviction.feature import Eviction
from .hints.feature import Hints
from .host_sharing.feature import HostSharing
from .keep_alive.feature import KeepAliveStatus
from .observe.feature import Recording, Savings
from .placement.feature import PlacementStatus
from .storage.feature import Storage

if TYPE_CHECKING:
    from .feature import Feature
    from .runtime import Runtime

FEATURES: tuple[Callable[[Runtime], Feature], ...] = (
    Eviction,
    # Before all that use the prefix history, which it replaces along with the policy.
    Hints,
    # Before all that read the capacity.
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
