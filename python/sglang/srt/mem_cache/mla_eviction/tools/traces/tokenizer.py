"""A model's tokenizer, loaded as the server would, once a trace needs it."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def tokenize(tokenizer_path: str, text: str, is_prompt: bool) -> list[int]:
    return _load(tokenizer_path).encode(text, add_special_tokens=is_prompt)


@functools.cache
def _load(path: str) -> PreTrainedTokenizerBase:
    # The tokenizer's threads would not survive a worker's fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from sglang.srt.hf_transformers.tokenizer import get_tokenizer

    try:
        if Path(path).is_absolute() and not Path(path).exists():
            raise FileNotFoundError("there is no such folder")
        tokenizer = get_tokenizer(path, trust_remote_code=False)
        # A folder with only a config can give a tokenizer with no vocabulary.
        if not tokenizer.encode("a", add_special_tokens=False):
            raise ValueError("it has no vocabulary")
    # The loaders fail with errors of any type.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"The trace has text, and the tokenizer of {path} does not load: {reason}. "
            "Set --tokenizer-path to one that needs no remote code."
        ) from None
    # Silences the tokenizer's warning about long prompts.
    tokenizer.model_max_length = 1 << 40
    return tokenizer
