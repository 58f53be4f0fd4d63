"""What an operator chooses about host sharing."""

from typing import Literal, NamedTuple

HostSharingMode = Literal["socket", "machine", "off"]


class SharingOptions(NamedTuple):
    mode: HostSharingMode
    # A hybrid's usual context length, if the operator has given one.
    context_tokens: int | None
    # The setting that turns sharing off, for error messages.
    off_setting: str
