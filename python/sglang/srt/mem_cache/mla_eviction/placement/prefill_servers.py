"""Makes placement the default on a prefill server with several ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view
from sglang.srt.runtime_context import num_dp_ranks_of

from ..config import config_of, places_prefills
from ..conflicts import PLACEMENT_CONFLICTS
from ..model.flops import why_not_mla

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs


def let_placement_choose_ranks(args: ServerArgs) -> None:
    """Switches the load balance method to `round_robin`, so that placement can run.

    On a prefill server, SGLang resolves `auto` to `follow_bootstrap_room`, which fixes
    each request's rank. Under any other method the prefill server registers the rank,
    and the decode server asks for it. The decode server caches the method, so the
    method cannot change after start-up.
    """
    resolved, config = resolving_view(args), config_of(args)
    if not (
        args.load_balance_method == "auto"
        and resolved.load_balance_method == "follow_bootstrap_room"
        and num_dp_ranks_of(resolved) > 1
        and places_prefills(config)
    ):
        return
    conflicts = [c for c in PLACEMENT_CONFLICTS if c.applies(args)]
    if not conflicts and (config.placement or not why_not_mla(model_config_of(args))):
        declare_resolution(args, __name__, load_balance_method="round_robin")
