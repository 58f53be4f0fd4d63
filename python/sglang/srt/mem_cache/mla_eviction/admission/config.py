"""The config key `admission`, and the flags that it cannot work with."""

from typing import Any

from ..config import CONFIG_FLAG, MLAEvictionConfig


class AdmissionConfig(MLAEvictionConfig, frozen=True):
    # Holds a new context back while it would displace ones that are about to return.
    admission: bool = False


def conflict(args: Any) -> str | None:
    """Names the first of the server's flags that rules admission out."""
    keeps_all = "keeps what the pools drop, in a store whose size is unknown here"
    for conflicts, setting, reason in (
        (
            args.disaggregation_mode != "null",
            "--disaggregation-mode",
            "runs a request's prefill and decode under different schedulers",
        ),
        (args.pp_size > 1, "--pp-size", "schedules each microbatch by itself"),
        (args.hicache_storage_backend, "--hicache-storage-backend", keeps_all),
        (
            args.enable_unified_cache_external_linker,
            "--enable-unified-cache-external-linker",
            keeps_all,
        ),
    ):
        if conflicts:
            return f"conflicts with {setting}, which {reason}"
    return None


def check_conflicts(config: AdmissionConfig, args: Any) -> None:
    if config.admission and (found := conflict(args)):
        raise ValueError(f'"admission" in {CONFIG_FLAG} {found}. Drop one of the two.')
