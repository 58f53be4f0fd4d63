"""Evidence and recordings. They subscribe to a cache's events and never change it."""

from ..events import OnFailure
from ..feature import log_fallback


def log_failure(name: str) -> OnFailure:
    """An observer that fails is turned off, and the server goes on."""
    return lambda error: log_fallback(name, "It is off.", error)
