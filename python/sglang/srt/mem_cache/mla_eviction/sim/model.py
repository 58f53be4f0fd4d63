"""A model's config, loaded as the server would, with no weights."""

from __future__ import annotations

import functools
import json
from pathlib import Path

from transformers import PretrainedConfig

from sglang.srt.configs import model_config as configs

from .driver import publish_server_args

# SGLang resolves its arguments for this name without asking for a GPU.
NO_MODEL = "dummy"
# A config class fills these in from its namesake model when the file leaves them out.
_SHAPE_FIELDS = (
    "hidden_size",
    "num_attention_heads",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    ("num_hidden_layers", "num_layers"),
    ("intermediate_size", "ffn_hidden_size"),
)
_EXPERT_FIELDS = (
    ("n_routed_experts", "num_experts"),
    ("moe_intermediate_size", "expert_ffn_hidden_size"),
    ("num_experts_per_tok", "num_experts_per_token", "moe_topk"),
    ("first_k_dense_replace", "zero_expert_num"),
    ("n_shared_experts", "num_shared_experts", "zero_expert_num"),
    "q_lora_rank",
    "v_head_dim",
)


class NotMLA(ValueError):
    pass


@functools.cache
def load_mla_model(model_path: str) -> configs.ModelConfig:
    """Reads the config of a folder or hub name. It never runs the model's own code."""
    folder = Path(model_path)
    if folder.is_absolute() and not folder.exists():
        raise ValueError(f"There is no folder {model_path}.")
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise ValueError(f"{model_path} has no config.json.")
    try:
        stated = PretrainedConfig.get_config_dict(model_path)[0]
    except OSError as error:
        # Only the parser's own error says what is wrong with the JSON, and where.
        if isinstance(cause := error.__context__, json.JSONDecodeError):
            raise ValueError(f"{error} {cause}") from None
        raise
    if not stated.get("architectures"):
        raise ValueError(f"The config of {model_path} lacks `architectures`.")
    publish_server_args(NO_MODEL, "--log-level", "error")
    try:
        model = configs.ModelConfig(model_path, trust_remote_code=False)
    except (AttributeError, TypeError) as error:
        raise ValueError(
            f"SGLang cannot load the config of {model_path}: {error}"
        ) from None
    if model.attention_arch != configs.AttentionArch.MLA:
        raise NotMLA(f"SGLang does not serve {stated['architectures'][0]} with MLA")

    stated |= stated.get("text_config") or {}
    sparse = any(getattr(model.hf_text_config, n, None) for n in _EXPERT_FIELDS[0])
    for field in (*_SHAPE_FIELDS, *(_EXPERT_FIELDS if sparse else ())):
        names = (field,) if isinstance(field, str) else field
        if stated.keys().isdisjoint(names):
            raise ValueError(f"The config of {model_path} lacks `{names[0]}`. Add it.")
    return model
