"""A DeepSeek-V3 with the real latent shape and random weights, sized for a CPU."""

import json
from pathlib import Path

VOCAB = 2048


def build_tiny_model(folder: Path) -> Path:
    import tokenizers
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.DeepseekV3Config(
        vocab_size=VOCAB,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        first_k_dense_replace=2,
        moe_layer_freq=1,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=64,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        # Large enough that greedy tokens depend on the whole prompt.
        initializer_range=0.2,
        max_position_embeddings=16384,
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    )
    torch.manual_seed(0)
    transformers.DeepseekV3ForCausalLM(config).save_pretrained(folder)

    words = ["<s>", "</s>", "<unk>", "system", "user", "assistant"]
    words += [f"w{index}" for index in range(len(words), VOCAB)]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template="{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
        "assistant",
    ).save_pretrained(folder)
    return folder


def build_tiny_hybrid(folder: Path) -> Path:
    """A Kimi-Linear with one layer of each kind, for `--load-format dummy`."""
    path = build_tiny_model(folder) / "config.json"
    config = json.loads(path.read_text()) | {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "q_lora_rank": None,
        "mla_use_nope": True,
        "linear_attn_config": {
            "kda_layers": [1],
            "full_attn_layers": [2],
            "num_heads": 1,
            "head_dim": 16,
            "short_conv_kernel_size": 4,
        },
    }
    path.write_text(json.dumps(config))
    return folder
