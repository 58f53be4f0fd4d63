"""Decides which exceptions in our code a server may survive, and logs those."""

import logging

import torch

logger = logging.getLogger(__name__)

# These can occur on one rank only. If that rank alone fell back to stock's behaviour,
# the ranks would build different batches.
_RANK_LOCAL_ERRORS = (
    MemoryError,
    OSError,
    RecursionError,
    SystemError,
    torch.OutOfMemoryError,
    torch.AcceleratorError,
)


def raise_if_rank_local(error: Exception) -> None:
    if isinstance(error, _RANK_LOCAL_ERRORS):
        raise error


def log_fallback(name: str, consequence: str, error: Exception) -> None:
    logger.error("MLA eviction: %s hit a bug. %s", name, consequence, exc_info=error)
