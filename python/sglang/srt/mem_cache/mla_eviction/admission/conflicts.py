"""The flags that admission cannot work with."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..config import CONFIG_FLAG, MLAEvictionConfig

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs


def conflict(args: ServerArgs) -> str | None:
    """Names the first of the server's flags that rules admission out."""
    for conflicts, setting, reason in (
        (
            args.enable_pd_role_switch,
            "--enable-pd-role-switch",
            "changes what a wait costs while requests are waiting",
        ),
        (
            args.enable_unified_cache_external_linker,
            "--enable-unified-cache-external-linker",
            "keeps what the pools drop, in a store that it asks for each request",
        ),
    ):
        if conflicts:
            return f"conflicts with {setting}, which {reason}"
    return None


def check_admission(config: MLAEvictionConfig, args: ServerArgs) -> None:
    if config.admission and (found := conflict(args)):
        raise ValueError(f'"admission" in {CONFIG_FLAG} {found}. Drop one of the two.')
