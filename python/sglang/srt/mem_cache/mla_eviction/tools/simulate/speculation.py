"""The draft steps and verified tokens that SGLang resolves for a launch line."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import NamedTuple

from sglang.srt.speculative.dflash_utils import parse_dflash_draft_config
from sglang.srt.speculative.dspark_components.dspark_config import (
    checkpoint_bundles_dspark_draft,
    parse_dspark_draft_config,
)
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from ..sizing.model_config import load_mla_model
from .hardware import Speculation

# SGLang's defaults: for EAGLE's family on an MLA model, and for NGRAM.
_EAGLE_STEPS, _NGRAM_TOKENS = 3, 12
# These algorithms draft a whole block in one step. Each value is the number of verified
# tokens beyond the block size: only DSPARK's block size excludes the token before the
# block.
_BEYOND_BLOCK = {"DSPARK": 1, "DFLASH": 0, "DFLY": 0}


class _DraftShape(NamedTuple):
    steps: int
    verified_tokens: int
    # The most tokens that a request can gain in a pass.
    most_tokens: int


def speculation_of(
    given: argparse.Namespace, model_path: str, acceptance_length: float | None
) -> Speculation:
    """Works out the draft's shape. Raises ValueError, naming a flag, if it cannot.

    An acceptance length with no algorithm stands for the model's own MTP layer.
    """
    named = SpeculativeAlgorithm.from_string(given.speculative_algorithm)
    if acceptance_length is None:
        if not named.is_none():
            raise ValueError(
                "--speculative-algorithm needs --acceptance-length: the tokens that a "
                "request gains in a pass, which the server logs as `accept len`."
            )
        return Speculation()
    name = named.name if given.speculative_algorithm else "EAGLE"
    if name == "NONE":
        raise ValueError("--acceptance-length needs another --speculative-algorithm.")
    steps, verified, most = _draft(name, given, model_path)
    if not 1 <= acceptance_length <= most:
        raise ValueError(
            f"--acceptance-length must be from 1 to {most} for {name}, with {steps} "
            f"draft steps and {verified} tokens verified."
        )
    return Speculation(acceptance_length, steps, verified)


def assumed_acceptance_length(
    given: argparse.Namespace, model_path: str
) -> float | None:
    """Returns the tokens gained per pass if each draft token is accepted half the time,
    or None without speculation. Raises ValueError as `speculation_of` does."""
    named = SpeculativeAlgorithm.from_string(given.speculative_algorithm)
    if named.is_none():
        return None
    most = _draft(named.name, given, model_path).most_tokens
    return round(2 - 0.5 ** (most - 1), 2)


def _draft(name: str, given: argparse.Namespace, model_path: str) -> _DraftShape:
    if name in _BEYOND_BLOCK:
        return _block_draft(name, given, model_path)
    if name == "NGRAM":
        # NGRAM looks up its draft, and runs no draft model.
        tokens = given.speculative_num_draft_tokens or _NGRAM_TOKENS
        return _DraftShape(0, tokens, tokens)
    if name in ("EAGLE", "EAGLE3", "STANDALONE"):
        steps, tokens = _eagle_shape(name, given)
    else:
        steps = _required(name, given, "speculative_num_steps")
        tokens = _required(name, given, "speculative_num_draft_tokens")
    return _DraftShape(steps, tokens, min(tokens, steps + 1))


def _eagle_shape(name: str, given: argparse.Namespace) -> tuple[int, int]:
    steps, top_k = given.speculative_num_steps, given.speculative_eagle_topk
    tokens = given.speculative_num_draft_tokens
    if not (steps or top_k or tokens or given.speculative_adaptive):
        return _EAGLE_STEPS, _EAGLE_STEPS + 1
    steps = _required(name, given, "speculative_num_steps")
    if top_k == 1 or given.speculative_adaptive or not (top_k or tokens):
        # A chain draft, for which SGLang overrides --speculative-num-draft-tokens.
        return steps, steps + 1
    return steps, _required(name, given, "speculative_num_draft_tokens")


def _required(name: str, given: argparse.Namespace, field: str) -> int:
    if (value := getattr(given, field)) is None:
        raise ValueError(
            f"Cannot tell the size of {name}'s draft from these flags. "
            f"Pass --{field.replace('_', '-')}."
        )
    return value


def _block_draft(name: str, given: argparse.Namespace, model_path: str) -> _DraftShape:
    flag = f"--speculative-{name.lower()}-block-size"
    if given.speculative_num_steps not in (None, 1):
        raise ValueError(f"{name} drafts in one step. Drop --speculative-num-steps.")
    block = getattr(given, f"speculative_{name.lower()}_block_size")
    tokens = given.speculative_num_draft_tokens
    if block is None and tokens is None:
        block = _checkpoints_block(name, given.speculative_draft_model_path, model_path)
        if block is None:
            raise ValueError(
                f"Cannot tell {name}'s block size from the flags, the model's config "
                f"or a draft's in a local folder. Pass {flag}."
            )
    if block is not None:
        verified = block + _BEYOND_BLOCK[name]
        if tokens not in (None, verified):
            raise ValueError(
                f"With {flag} {block}, --speculative-num-draft-tokens must be "
                f"{verified}."
            )
        tokens = verified
    return _DraftShape(1, tokens, tokens)


def _checkpoints_block(
    name: str, draft_path: str | None, model_path: str
) -> int | None:
    """Returns the block size from the draft's config, if that config is available."""
    try:
        if name == "DFLASH":
            config = _local_config(draft_path)
            return parse_dflash_draft_config(draft_hf_config=config).block_size
        if draft_path in (None, model_path):
            config = load_mla_model(model_path).hf_config
            if name == "DFLY":
                return getattr(config, "dfly_block_size", None)
            if not checkpoint_bundles_dspark_draft(config):
                config = _local_config(f"{model_path}/dspark")
        else:
            config = _local_config(draft_path)
        return parse_dspark_draft_config(draft_hf_config=config).gamma
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"Cannot read {name}'s draft config: {error}") from None


def _local_config(folder: str | None) -> dict[str, object]:
    """Reads a config.json. Returns {} for a hub name, or a folder that is not here."""
    if folder is None or not (file := Path(folder, "config.json")).is_file():
        return {}
    return json.loads(file.read_bytes())
