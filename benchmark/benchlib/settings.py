"""The models, and the one table of the server settings that the scripts compare."""

import json
from pathlib import Path
from typing import NamedTuple

from sglang_mla_eviction.config import CONFIG_FLAG, FLAG

DEEPSEEK_V3, DEEPSEEK_V4, GLM, KIMI_LINEAR = (
    str(Path(__file__).resolve().parents[1] / folder)
    for folder in ("deepseek-v3", "deepseek-v4-flash", "glm-5.2", "kimi-linear")
)


class Setting(NamedTuple):
    label: str
    flags: tuple[str, ...] = ()


def ours(**config) -> tuple[str, ...]:
    return FLAG, CONFIG_FLAG, json.dumps(config)


def hicache(ratio: float) -> tuple[str, ...]:
    write_back = "--hicache-write-policy=write_back"
    return "--enable-hierarchical-cache", f"--hicache-ratio={ratio}", write_back


def capped(running: int, attn_dp_size: int = 1) -> Setting:
    """Stock, tuned. Under DP attention SGLang shares the cap out among the ranks."""
    cap = f"--max-running-requests={running * attn_dp_size}"
    return Setting(f"Stock, `lpm`, {running} running", (*_LPM, cap))


_LPM, _HICACHE = ("--schedule-policy=lpm",), hicache(0.75)
# AgentX's recipe gives each GPU 270 GB, which is about 1.8 pools.
_AGENTX_HICACHE = hicache(1.8)
_DISK = "--hicache-storage-backend=fast_file"
_THROUGH_DISK = *_AGENTX_HICACHE, _DISK, "--hicache-write-policy=write_through"
SETTINGS = {
    "stock": Setting("Stock"),
    "hicache": Setting("Stock with HiCache", _HICACHE),
    "lpm": Setting("Stock, `lpm`", _LPM),
    "capped": capped(6),
    # Only the router differs.
    "fewest": Setting("Stock, fewest sessions"),
    "flag": Setting("The flag alone", (FLAG,)),
    "flag-hicache": Setting("The flag with HiCache", (*_HICACHE, FLAG)),
    "eviction": Setting(
        "Admission and placement off", ours(admission=False, placement=False)
    ),
    "unbounded": Setting("The flag, with no bound", ours(max_hold_s=0)),
    "placement": Setting("The flag, admission off", ours(admission=False)),
    # On a prefill server, admission runs only if it is asked for.
    "prefill": Setting("The flag, admission on", ours(admission=True)),
    "agentx": Setting("Stock, with AgentX's HiCache", _AGENTX_HICACHE),
    "agentx-flag": Setting("The same with the flag", (*_AGENTX_HICACHE, FLAG)),
    "agentx-disk": Setting("Stock, with a disk", (*_AGENTX_HICACHE, _DISK)),
    "agentx-disk-flag": Setting(
        "The flag, with a disk", (*_AGENTX_HICACHE, _DISK, FLAG)
    ),
    "agentx-disk-wait": Setting(
        "Stock, with a disk and `wait_complete`",
        (*_AGENTX_HICACHE, _DISK, "--hicache-storage-prefetch-policy=wait_complete"),
    ),
    "through-disk": Setting("Stock, with a disk and write-through", _THROUGH_DISK),
    "through-disk-flag": Setting(
        "The flag, with a disk and write-through", (*_THROUGH_DISK, FLAG)
    ),
}
STOCK, OURS = SETTINGS["stock"], SETTINGS["flag"]
