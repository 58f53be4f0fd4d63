"""The settings of a server that rule out the flag, or one of its features."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from .config import CONFIG_FLAG, FLAG, MLAEvictionConfig

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs


class Conflict(NamedTuple):
    # The conflicting setting. It may name one of the server's arguments in braces.
    setting: str
    applies: Callable[[ServerArgs], object]
    reason: str
    # Whether asking for the feature is refused. If not, the server starts without it.
    is_error: bool = True

    def describe(self, args: ServerArgs) -> str:
        return f"conflicts with {self.setting.format(args=args)}, which {self.reason}"


Conflicts = tuple[Conflict, ...]


def _uses_rust_server(_: ServerArgs) -> bool:
    from sglang.srt.environ import envs

    return envs.SGLANG_RUST_SERVER.get()


_OWN_CACHE = "builds its own prefix cache"
FLAG_CONFLICTS = (
    Conflict(
        "--enable-hisparse",
        lambda args: args.enable_hisparse,
        "needs the radix cache off",
    ),
    Conflict("--enable-lmcache", lambda args: args.enable_lmcache, _OWN_CACHE),
    Conflict("--enable-flexkv", lambda args: args.enable_flexkv, _OWN_CACHE),
    Conflict(
        "--radix-cache-backend {args.radix_cache_backend}",
        lambda args: args.radix_cache_backend,
        _OWN_CACHE,
    ),
    Conflict(
        "--radix-eviction-policy {args.radix_eviction_policy}",
        # state_cost ranks recurrent states alone, and we rank latents alone.
        lambda args: args.radix_eviction_policy not in ("lru", "state_cost"),
        "also chooses victims",
    ),
)
ADMISSION_CONFLICTS = (
    Conflict(
        "--enable-pd-role-switch",
        lambda args: args.enable_pd_role_switch,
        "changes what a wait costs while requests are waiting",
    ),
    Conflict(
        "--enable-unified-cache-external-linker",
        lambda args: args.enable_unified_cache_external_linker,
        "keeps what the pools drop, in a store that it asks for each request",
    ),
    Conflict(
        "--disaggregation-mode decode",
        lambda args: args.disaggregation_mode == "decode",
        "prefills nothing",
        is_error=False,
    ),
)
KEEP_ALIVE_CONFLICTS = (
    Conflict(
        "SGLANG_RUST_SERVER",
        _uses_rust_server,
        "replaces the Python HTTP server",
        is_error=False,
    ),
)
PLACEMENT_CONFLICTS = (
    Conflict(
        "--load-balance-method follow_bootstrap_room",
        lambda args: args.load_balance_method == "follow_bootstrap_room",
        "fixes each request's rank",
        is_error=False,
    ),
    Conflict(
        "--disaggregation-mode decode",
        lambda args: args.disaggregation_mode == "decode",
        "prefills nothing",
        is_error=False,
    ),
    Conflict(
        "--disable-radix-cache",
        lambda args: args.disable_radix_cache,
        "keeps no prefixes",
        is_error=False,
    ),
    Conflict(
        "SGLANG_RUST_SERVER",
        _uses_rust_server,
        "sends no requests through the data-parallel controller",
        is_error=False,
    ),
)


def find_conflict(conflicts: Conflicts, args: ServerArgs) -> Conflict | None:
    """Returns the first conflict that applies to the arguments as resolved so far."""
    resolved = _resolved(args)
    found = (c for c in conflicts if c.applies(resolved))
    return next(found, None)


def why_conflicting(conflicts: Conflicts, args: ServerArgs) -> str | None:
    conflict = find_conflict(conflicts, args)
    return conflict and f"it {conflict.describe(_resolved(args))}"


def refuse_conflict(conflicts: Conflicts, spelling: str, args: ServerArgs) -> None:
    """Raises ValueError for a conflict that is an error. `spelling` is how the user
    asked for the feature."""
    if (conflict := find_conflict(conflicts, args)) and conflict.is_error:
        what = conflict.describe(_resolved(args))
        raise ValueError(f"{spelling} {what}. Drop one of the two.")


def check_conflicts(args: ServerArgs, config: MLAEvictionConfig) -> None:
    """Raises ValueError if the flag, or a feature that the config asks for, cannot work
    with the server's other arguments."""
    refuse_conflict(FLAG_CONFLICTS, FLAG, args)
    if config.admission:
        refuse_conflict(ADMISSION_CONFLICTS, f'"admission" in {CONFIG_FLAG}', args)


def _resolved(args: ServerArgs) -> ServerArgs:
    # Not get_memory() and its like, some of which the controller's role may not read.
    from sglang.srt.arg_groups.overrides import resolving_view

    return resolving_view(args)
