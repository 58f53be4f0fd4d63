"""The flags that admission cannot work with."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..config import CONFIG_FLAG, MLAEvictionConfig

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

KEEPS_ALL = "keeps what the pools drop, in a store whose size is unknown here"


def conflict(args: ServerArgs) -> str | None:
    """Names the first of the server's flags that rules admission out."""
    for conflicts, setting, reason in (
        (
            args.disaggregation_mode != "null",
            "--disaggregation-mode",
            "runs a request's prefill and decode under different schedulers",
        ),
        (args.pp_size > 1, "--pp-size", "schedules each microbatch by itself"),
        (args.hicache_storage_backend, "--hicache-storage-backend", KEEPS_ALL),
        (
            args.enable_unified_cache_external_linker,
            "--enable-unified-cache-external-linker",
            KEEPS_ALL,
        ),
    ):
        if conflicts:
            return f"conflicts with {setting}, which {reason}"
    return None


def check_admission(config: MLAEvictionConfig, args: ServerArgs) -> None:
    if config.admission and (found := conflict(args)):
        raise ValueError(f'"admission" in {CONFIG_FLAG} {found}. Drop one of the two.')
