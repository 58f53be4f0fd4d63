"""A DeepSeek-V3 with the real latent shape and random weights, for a CPU or a GPU."""

import json
from pathlib import Path

VOCAB = 2048


def build_tiny_model(folder: Path) -> Path:
    return _build(
        folder,
        layers=2,
        heads=4,
        device="cpu",
        dtype="float32",
        hidden_size=128,
        intermediate_size=256,
        q_lora_rank=64,
        # Large enough that greedy tokens depend on the whole prompt.
        initializer_range=0.2,
    )


def build_gpu_model(folder: Path, layers: int, device: str = "cuda") -> Path:
    """DeepSeek-V2-Lite's attention, with dense layers in place of its experts."""
    return _build(
        folder,
        layers=layers,
        heads=16,
        device=device,
        dtype="bfloat16",
        hidden_size=2048,
        intermediate_size=11264,
        q_lora_rank=None,
        initializer_range=0.05,
    )


def _build(
    folder: Path, layers: int, heads: int, device: str, dtype: str, **shape
) -> Path:
    import tokenizers
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.DeepseekV3Config(
        vocab_size=VOCAB,
        num_hidden_layers=layers,
        first_k_dense_replace=layers,
        moe_layer_freq=1,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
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
        **shape,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.DeepseekV3ForCausalLM(config)
    model.to("cpu", getattr(torch, dtype)).save_pretrained(folder)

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
