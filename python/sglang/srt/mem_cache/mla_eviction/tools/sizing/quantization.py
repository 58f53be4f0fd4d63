"""The bytes that a parameter takes, by the module that it belongs to."""

from __future__ import annotations

import fnmatch
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from sglang.srt.configs.model_config import ModelConfig

# Bits per value, including scales: an 8-bit scale for each 16 (NVFP4) or 32 (MXFP4)
# values, or a 16-bit scale for each 128 (INT4).
_NVFP4_BITS, _MXFP4_BITS, _INT4_BITS = 4.5, 4.25, 4.125
# Maps a pattern in a method's name to the bits of routed experts and of other
# projections. None means that the other projections are unquantized. The first match
# wins.
_METHODS: dict[str, tuple[float, float | None]] = {
    "w4a(fp)?8": (_INT4_BITS, 8),
    "mxfp4": (_MXFP4_BITS, None),
    "fp4": (_NVFP4_BITS, None),
    "mxfp8": (8.25, 8.25),
    "fp8|int8": (8, 8),
    "awq|gptq|wna16": (_INT4_BITS, _INT4_BITS),
}
# The keys under which a checkpoint lists its unquantized modules.
_EXCLUSIONS = "ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert"


class Quantization(NamedTuple):
    name: str
    plain_bits: float
    expert_bits: float
    projection_bits: float
    excluded: re.Pattern[str] | None = None

    def bytes_each(self, module: str) -> float:
        """Returns a parameter's bytes. `module` is named as in a checkpoint, without
        the `language_model.` prefix."""
        is_kept = self.excluded and any(
            self.excluded.match(name) for name in (module, f"language_model.{module}")
        )
        if is_kept or not module.endswith("_proj"):
            return self.plain_bits / 8
        return (self.expert_bits if ".experts." in module else self.projection_bits) / 8


def stated_quantization(model: ModelConfig) -> dict[str, Any]:
    """Returns the config's quantization settings, or a local hf_quant_config.json's."""
    stated = getattr(model.hf_config, "quantization_config", None) or getattr(
        model.hf_text_config, "quantization_config", None
    )
    side_file = Path(model.model_path, "hf_quant_config.json")
    if not stated and side_file.is_file():
        stated = msgspec.json.decode(side_file.read_bytes(), type=dict).get(
            "quantization"
        )
    return stated if isinstance(stated, dict) else {}


def quantization_of(model: ModelConfig, flag: str | None) -> Quantization:
    """`flag` is SGLang's --quantization, used only if the checkpoint has no method."""
    plain = 8 * model.dtype.itemsize
    stated = stated_quantization(model)
    name = stated.get("quant_algo") or stated.get("quant_method") or flag
    if name in (None, "unquant"):
        return Quantization(
            str(model.dtype).removeprefix("torch."), plain, plain, plain
        )
    name = str(name).lower()
    try:
        experts, others = _bits(name, stated)
        excluded = _excluded(stated)
    except (LookupError, TypeError, AttributeError, ArithmeticError, re.error):
        raise ValueError(
            f"Cannot tell the size of weights that are quantized as {name}. Give "
            "`plan` --memory-gib, or `simulate` --pool-tokens."
        ) from None
    if getattr(model.hf_text_config, "expert_dtype", None) == "fp4":
        name, experts = f"{name}, with fp4 experts", _MXFP4_BITS
    # A checkpoint that lists unquantized modules has quantized all the others.
    others = others or (experts if excluded else plain)
    return Quantization(name, plain, experts, others, excluded)


def _bits(name: str, stated: dict[str, Any]) -> tuple[float, float | None]:
    if name == "compressed-tensors":
        groups = [group["weights"] for group in stated["config_groups"].values()]
        bits = [_scaled_bits(group["num_bits"], group) for group in groups]
        return sorted(bits)[0], max(bits)
    if "bits" in stated:
        return (each := _scaled_bits(stated["bits"], stated)), each
    return [bits for part, bits in _METHODS.items() if re.search(part, name)][0]


def _scaled_bits(bits: int, scheme: dict[str, Any]) -> float:
    """Adds each group's scale. A group size of -1, or none, stands for a whole row."""
    group = scheme.get("group_size") or -1
    scale_bits = 8 if scheme.get("type") == "float" else 16
    return bits + (scale_bits / group if group > 0 else 0.0)


def _excluded(stated: dict[str, Any]) -> re.Pattern[str] | None:
    """Entries are regular expressions after `re:`, globs, or parts of a name."""

    def pattern(entry: str) -> str:
        if entry.startswith("re:"):
            return entry.removeprefix("re:")
        if "*" in entry:
            return fnmatch.translate(entry)
        return rf"(.*\.)?{re.escape(entry)}(\.|$)"

    entries = [entry for key in _EXCLUSIONS for entry in stated.get(key) or ()]
    return re.compile("|".join(map(pattern, entries))) if entries else None
