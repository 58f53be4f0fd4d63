"""Checks that the installed SGLang is one that the plugin can patch."""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections.abc import Mapping

from packaging.version import Version

from ..config import FLAG
from .seams import ARGUMENT_SEAMS, OPTIONAL_MODULES, moved_seams, seams_in

logger = logging.getLogger(__name__)

SUPPORTED_SGLANG = "1.0.1"
ANY_VERSION = "SGLANG_MLA_EVICTION_ANY_VERSION"


def is_built_in() -> bool:
    """Whether this SGLang has the upstream patch, and so needs no hooks."""
    from sglang.srt.server_args import ServerArgs

    return hasattr(ServerArgs, "enable_mla_aware_eviction")


def check_sglang_version() -> None:
    """Raises ValueError unless this SGLang can take our arguments."""
    from sglang.version import __version__

    if is_built_in():
        return
    if not _is_supported(__version__) and os.environ.get(ANY_VERSION) != "1":
        raise ValueError(
            f"{FLAG} supports SGLang {SUPPORTED_SGLANG}, and {__version__} is "
            f"installed. Install sglang=={SUPPORTED_SGLANG}, or drop the flag. To try "
            f"this build at your own risk, set {ANY_VERSION}=1."
        )
    _refuse_moved(ARGUMENT_SEAMS, __version__)


def check_seams() -> None:
    """Raises ValueError if SGLang lacks a name that we rely on, as a fork may whatever
    its version. Call it again once SGLang has loaded one of OPTIONAL_MODULES.

    It imports the scheduler, so SGLang must have set up its environment by now."""
    from sglang.version import __version__

    if is_built_in():
        return
    loaded = [name for name in OPTIONAL_MODULES if f"sglang.srt.{name}" in sys.modules]
    for module in (None, *loaded):
        _check_once(__version__, module)


def _is_supported(version: str) -> bool:
    parsed = Version(version)
    return parsed.base_version == SUPPORTED_SGLANG and not parsed.is_prerelease


@functools.cache
def _check_once(version: str, optional_module: str | None) -> None:
    _refuse_moved(seams_in(optional_module), version)
    if optional_module is None and not _is_supported(version):
        logger.warning(
            "%s is untested on SGLang %s. The names that it relies on are in place, "
            "but may behave differently: run `sglang-mla-eviction validate`.",
            FLAG,
            version,
        )


def _refuse_moved(seams: Mapping[str, str | None], version: str) -> None:
    if moved := moved_seams(seams):
        raise ValueError(
            f"{FLAG} cannot run on SGLang {version}, which has moved or changed "
            f"{', '.join(moved)}. Install sglang=={SUPPORTED_SGLANG}, or drop the flag."
        )
