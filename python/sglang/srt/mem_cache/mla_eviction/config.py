"""The contents of --mla-eviction-config."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec

from .host_sharing.options import HostSharingMode, SharingOptions

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

logger = logging.getLogger(__name__)

FLAG = "--enable-mla-aware-eviction"
FLAG_HELP = (
    "For MLA models, keep more contexts cached, first of all by evicting by learned "
    "reuse and recompute cost instead of least recent use."
)
CONFIG_FLAG = "--mla-eviction-config"
CONFIG_HELP = (
    f"A JSON object that configures {FLAG}. Example: '{{\"history_pools\": 8}}'"
)
LONGEST_HOLD_S = 86_400
# Just under a 10 s idle timeout. Not sooner, since a keep-alive sends status 200, and a
# later error can then no longer have its own status.
KEEP_ALIVE_S = 9.5
# Enough to write a node's device pools, which are under 200 GB of latents, at 7 GB/s.
DRAIN_S = 30


class MLAEvictionConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A feature whose key is None is on wherever it helps, unless `policy` is lru."""

    # With "lru", SGLang's own order evicts until the policy is switched on.
    policy: Literal["learned", "lru"] = "learned"
    # How much traffic is remembered after its eviction, in pool sizes.
    history_pools: Annotated[int, msgspec.Meta(ge=2, le=64)] = 16
    # 1 values a token by its recompute cost, and 0 values all tokens alike.
    cost_weight: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0
    # Holds an uncached context back while it would displace ones that will return.
    admission: bool | None = None
    # A folder for recordings of the traffic, and the size at which one ends.
    record_dir: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    record_max_mb: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] = 1024
    # Lets clients say how long their contexts are worth keeping.
    hints: bool = False
    # Admission paces held requests so that none waits longer for its first token. With
    # 0 there is no bound, and without a value the load sets one.
    max_hold_s: Annotated[float, msgspec.Meta(ge=0, le=LONGEST_HOLD_S)] | None = None
    # Chooses each request's data-parallel rank, by its context and the ranks' loads.
    placement: bool | None = None
    # Which tensor-parallel ranks share one host copy.
    host_sharing: HostSharingMode | None = None
    # A hybrid's usual context length, by which its shared host tier is divided between
    # the latents and the recurrent states.
    context_tokens: Annotated[int, msgspec.Meta(ge=1, le=1 << 24)] | None = None
    # The silence after which a stream gets a keep-alive. 0 sends none.
    keep_alive_s: Annotated[float, msgspec.Meta(ge=0, le=LONGEST_HOLD_S)] | None = None
    # How long a server that stops may write its cache to storage. 0 is no drain.
    drain_s: Annotated[float, msgspec.Meta(ge=0, le=3600)] | None = None

    def wants(self, setting: bool | None) -> bool:
        return self.policy == "learned" if setting is None else setting

    @property
    def keep_alive_interval_s(self) -> float:
        if self.keep_alive_s is not None:
            return self.keep_alive_s
        only_observes = self.policy == "lru" and not self.admission
        return 0 if only_observes else KEEP_ALIVE_S

    @property
    def drain_limit_s(self) -> float:
        if self.drain_s is not None:
            return self.drain_s
        return 0 if self.policy == "lru" else DRAIN_S

    @property
    def host_sharing_mode(self) -> HostSharingMode:
        return self.host_sharing or ("off" if self.policy == "lru" else "socket")

    @property
    def sharing_options(self) -> SharingOptions:
        off_setting = f'{{"host_sharing": "off"}} in {CONFIG_FLAG}'
        return SharingOptions(self.host_sharing_mode, self.context_tokens, off_setting)


def places_prefills(config: MLAEvictionConfig | None) -> bool:
    """Whether a prefill server with no --load-balance-method uses placement. None is a
    server without the flag."""
    return config is not None and config.wants(config.placement)


def config_of(args: ServerArgs) -> MLAEvictionConfig:
    return parse_config(args.mla_eviction_config)


def parse_config(raw: str | dict[str, object] | None) -> MLAEvictionConfig:
    """Takes JSON text, or the mapping that an Engine caller may pass instead."""
    try:
        if isinstance(raw, str):
            return msgspec.json.decode(raw, type=MLAEvictionConfig)
        return msgspec.convert({} if raw is None else raw, MLAEvictionConfig)
    except msgspec.DecodeError as error:
        defaults = msgspec.json.encode(MLAEvictionConfig()).decode()
        raise ValueError(
            f"{CONFIG_FLAG} is invalid: {error}. Pass a JSON object with any of "
            f"these keys (defaults shown), or drop the option: {defaults}"
        ) from None


def warn_if_config_is_unused(enabled: bool, config: object) -> None:
    # Not an error, so that dropping the flag alone is enough to roll back.
    if config is not None and not enabled:
        logger.warning("%s has no effect without %s.", CONFIG_FLAG, FLAG)
