"""Contexts for the tests of storage, and checkpoints with other weights."""

import random
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from safetensors.torch import load_file, save_file

from sglang_cpu_platform.model import VOCAB
from support import load

PAGE, CONTEXT_TOKENS = 16, 512


class Replies(NamedTuple):
    outputs: list
    # Of each context. All but its last token can hit.
    hits: list
    storage_tokens: int


def contexts(count, seed, system_tokens=0):
    """Each has whole pages and one more token, and is long enough to be prefetched."""
    draw = random.Random(seed)
    system = draw.choices(range(8, VOCAB), k=system_tokens)
    own_tokens = CONTEXT_TOKENS + 1 - system_tokens
    return [system + draw.choices(range(8, VOCAB), k=own_tokens) for _ in range(count)]


def ask(server, prompts, threads=1, **fields):
    def one(prompt):
        return server.generate(prompt, load.NEW_TOKENS, **fields)

    with ThreadPoolExecutor(threads) as pool:
        replies = list(pool.map(one, prompts))
    infos = [reply["meta_info"] for reply in replies]
    tiers = [info.get("cached_tokens_details") or {} for info in infos]
    return Replies(
        [reply["output_ids"] for reply in replies],
        [info["cached_tokens"] for info in infos],
        sum(each.get("storage") or 0 for each in tiers),
    )


def cold_outputs(server, prompts):
    """What the server's present weights give with nothing cached."""
    return [ask(server, [p], cache_salt=uuid.uuid4().hex).outputs[0] for p in prompts]


def with_other_weights(model, folder):
    """Copies a checkpoint, and negates the projections to its latents."""
    shutil.copytree(model, folder)
    (path,) = folder.glob("*.safetensors")
    tensors = load_file(path)
    save_file({k: -v if "kv_a_proj" in k else v for k, v in tensors.items()}, path)
    return folder
