"""The operator's settings for host sharing."""

from typing import Literal, NamedTuple

HostSharingMode = Literal["socket", "machine", "off"]


class SharingOptions(NamedTuple):
    mode: HostSharingMode
    # A hybrid model's usual context length, if the operator has given one.
    context_tokens: int | None
    # The setting that turns sharing off, for error messages.
    off_setting: str
