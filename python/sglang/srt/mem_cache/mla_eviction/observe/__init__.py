"""Evidence and recordings. They subscribe to a cache's events and never change it."""

import logging

from ..events import OnFailure

logger = logging.getLogger(__name__)


def log_failure(name: str) -> OnFailure:
    """An observer that fails is turned off, and the server goes on."""
    return lambda error: logger.error(
        "MLA eviction: %s failed, and is off.", name, exc_info=error
    )
