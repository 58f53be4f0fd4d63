"""A model's config, loaded as the server would, with no weights."""

from __future__ import annotations

import functools
import json
import logging
from pathlib import Path
from typing import Annotated

import msgspec
from transformers.utils import cached_file

from sglang.srt.configs import model_config as configs
from sglang.srt.hf_transformers.mistral_utils import is_mistral_model

from ...model.flops import why_not_mla
from ..replay.driver import publish_server_args

logger = logging.getLogger(__name__)

# SGLang resolves its arguments for this name without asking for a GPU.
NO_MODEL = "dummy"
_CONFIG, _MISTRAL_CONFIG = "config.json", "params.json"

_Layers = Annotated[int, msgspec.Meta(ge=1, le=4096)]
_Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]
# Maps each field's space-separated spellings to its type. The file or its config class
# must provide _SHAPE_FIELDS and, for an MoE model, _EXPERT_FIELDS.
_SHAPE_FIELDS: dict[str, object] = {
    "hidden_size": _Size,
    "num_attention_heads": _Size,
    "kv_lora_rank": _Size | None,
    "qk_nope_head_dim": _Count | None,
    "qk_rope_head_dim": _Count | None,
    "num_hidden_layers num_layers": _Layers,
    "intermediate_size ffn_hidden_size": _Count | None,
}
_EXPERTS = "n_routed_experts num_experts"
_EXPERT_FIELDS: dict[str, object] = dict.fromkeys(
    (
        _EXPERTS,
        "moe_intermediate_size expert_ffn_hidden_size",
        "num_experts_per_tok num_experts_per_token moe_topk",
        "first_k_dense_replace zero_expert_num",
        "n_shared_experts num_shared_experts zero_expert_num",
        "q_lora_rank",
        "v_head_dim",
    ),
    _Count | None,
)
_OPTIONAL_FIELDS: dict[str, object] = {
    "architectures": list[str] | None,
    "moe_layer_freq": _Count | list[_Count | bool] | None,
    "routed_expert_hidden_size": _Size | None,
    "index_topk index_n_heads index_head_dim": _Size | None,
    "index_kpool": _Size,
    # Linear attention's fields.
    "num_heads head_dim": _Count | None,
}
# DeepSeek-V4's fields.
_COMPRESSED_FIELDS: dict[str, object] = {
    "num_hidden_layers": _Layers,
    "compress_ratios": list[_Count],
    "n_shared_experts": _Count,
    **dict.fromkeys(
        (
            *("hidden_size", "num_attention_heads", "head_dim", "qk_rope_head_dim"),
            *("q_lora_rank", "o_lora_rank", "o_groups", "sliding_window"),
            *("index_topk", "index_n_heads", "index_head_dim"),
            *("moe_intermediate_size", "num_experts_per_tok"),
        ),
        _Size,
    ),
}
# The fields that V4.1 adds to V4's.
_SHARING_FIELDS: dict[str, object] = {
    "kv_source_layer_ids index_source_layer_ids engram_layer_ids": list[_Count],
    "candidate_source_layer_id": int,
    "candidate_topk_blocks candidate_block_size": _Count,
    "engram_max_ngram_size engram_n_heads engram_head_dim hc_mult": _Count,
}
_COMPRESSED_ARCHITECTURES = (["DeepseekV4ForCausalLM"], ["DeepseekV41ForCausalLM"])
_MISTRAL_NAMES = {
    "hidden_size": "dim",
    "num_attention_heads": "n_heads",
    "num_hidden_layers": "n_layers",
    "intermediate_size": "hidden_dim",
    "moe_intermediate_size": "expert_hidden_dim",
    "moe_layer_freq": "route_every_n",
}
# The sections in which a config file may nest the fields above.
_SECTIONS = (
    "text_config",
    "llm_config",
    "language_config",
    "moe",
    "linear_attn_config",
)


class NotMLA(ValueError):
    pass


@functools.cache
def load_mla_model(model_path: str) -> configs.ModelConfig:
    """Reads the config of a folder or hub name. Never runs the model's own code."""
    file = _config_file(model_path)
    stated, where = _read_fields(file), f"The config of {model_path}"
    renamed = _MISTRAL_NAMES if file.name == _MISTRAL_CONFIG else {}

    def spellings(field: str) -> list[str]:
        names = field.split()
        return [*(renamed[name] for name in names if name in renamed), *names]

    def check(kinds: dict[str, object]) -> None:
        for field, kind in kinds.items():
            for name in filter(stated.__contains__, spellings(field)):
                try:
                    msgspec.convert(stated[name], kind)
                except msgspec.ValidationError as error:
                    raise ValueError(f"{where} has a bad `{name}`: {error}.") from None

    # DeepSeek-VL2 states only what differs from its config class.
    relies_on_defaults = "language_config" in stated
    is_compressed = stated.get("architectures") in _COMPRESSED_ARCHITECTURES
    kinds = _SHAPE_FIELDS | _EXPERT_FIELDS | _OPTIONAL_FIELDS
    if is_compressed:
        kinds = _COMPRESSED_FIELDS | _SHARING_FIELDS
    # Non-MLA models use the same field names with other types. So unless the file is
    # clearly an MLA model's, the types are checked only after SGLang has loaded it.
    if is_compressed or "kv_lora_rank" in stated or relies_on_defaults:
        check(kinds)
    if not (stated.get("architectures") or renamed or relies_on_defaults):
        raise ValueError(f"{where} lacks `architectures`.")

    publish_server_args(NO_MODEL, "--log-level", "error")
    try:
        model = configs.ModelConfig(model_path, trust_remote_code=False)
    # Config classes raise errors of any type for a bad file, including AssertionError.
    except Exception as error:
        raise ValueError(
            f"SGLang cannot load the config of {model_path}: {error}"
        ) from None
    if reason := why_not_mla(model):
        raise NotMLA(reason)
    check(kinds)

    config = model.hf_text_config
    sparse = any(getattr(config, name, None) for name in _EXPERTS.split())
    needed = _SHAPE_FIELDS | (_EXPERT_FIELDS if sparse else {})
    supplied = []
    for field in _COMPRESSED_FIELDS if is_compressed else needed:
        if stated.keys().isdisjoint(names := spellings(field)):
            found = next((name for name in names if hasattr(config, name)), None)
            if found is None:
                raise ValueError(f"{where} lacks `{names[0]}`. Add it.")
            supplied.append(f"`{found}` is {getattr(config, found)}")
    if supplied:
        # The class's defaults may describe another model, so a missing field would
        # otherwise give wrong sizes silently.
        logger.warning(
            "%s leaves fields to SGLang's config class, so they get the same defaults "
            "as on a server: %s.",
            *(where, ", ".join(supplied)),
        )
    if is_compressed:
        return model
    # The pool is built from these two fields before any other code validates them.
    for name in ("kv_lora_rank", "qk_rope_head_dim"):
        if getattr(model, name) is None:
            raise ValueError(f"{where} has null for `{name}`.")
    return model


def _config_file(model_path: str) -> Path:
    """Finds the config file that SGLang would read."""
    path = Path(model_path)
    if path.is_file():
        return path
    if path.is_absolute() and not path.exists():
        raise ValueError(f"There is no folder {model_path}.")
    name = _MISTRAL_CONFIG if is_mistral_model(model_path) else _CONFIG
    if path.is_dir() and not (path / name).is_file():
        raise ValueError(f"{model_path} has no {name}.")
    return Path(cached_file(model_path, name))


def _read_fields(file: Path) -> dict[str, object]:
    """Returns what the file itself states, with its sections flattened."""
    try:
        # SGLang uses this JSON parser too, so we refuse the same files as a server.
        fields = json.loads(file.read_text("utf-8"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{file} must hold a JSON object.")
    for section in _SECTIONS:
        if isinstance(nested := fields.get(section), dict):
            fields |= {k: v for k, v in nested.items() if k != "architectures"}
    return fields
