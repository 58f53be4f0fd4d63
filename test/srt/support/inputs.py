"""Model configs and tokens for tests."""

import functools
import itertools
import json
import tempfile
from pathlib import Path

DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": 129280,
    "max_position_embeddings": 163840,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "intermediate_size": 18432,
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
}
_FOLDER = tempfile.TemporaryDirectory()
# SGLang takes ids from a million up for images.
_TOKENS = (token % 999_999 + 1 for token in itertools.count())


def model_folder(config=DEEPSEEK_V3):
    return _write_config(json.dumps(config))


@functools.cache
def _write_config(text):
    folder = Path(tempfile.mkdtemp(dir=_FOLDER.name))
    (folder / "config.json").write_text(text)
    return folder


def fresh(count):
    """Tokens that no other prompt has."""
    return list(itertools.islice(_TOKENS, count))
