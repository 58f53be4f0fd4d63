"""Identifies a checkpoint without reading all of it."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import xxhash

from sglang.srt.utils.common import find_local_repo_dir

_WEIGHT_SUFFIXES = ".safetensors", ".bin", ".pt", ".gguf"
# Training changes almost every tensor that it touches, so 8 MiB of samples, spread
# evenly over the checkpoint, tell two fine-tunes apart.
_SAMPLES, _SAMPLE_BYTES = 2048, 4096


class WeightsDigest(NamedTuple):
    # A digest of the config and of samples of the weights. Copies of a checkpoint have
    # the same digest. So may a checkpoint in which only a few values were edited.
    content: str
    # A digest of the files' paths and modification times, which any edit changes.
    files: str


def identify(model_path: str, revision: str | None = None) -> WeightsDigest | None:
    """Returns None if this machine has no readable weights under that path or name."""
    try:
        folder = Path(model_path)
        if not folder.is_dir():
            folder = Path(find_local_repo_dir(model_path, revision) or model_path)
        paths = sorted(p for p in folder.iterdir() if p.suffix in _WEIGHT_SUFFIXES)
        return _digests(folder / "config.json", paths) if paths else None
    except OSError:
        return None


def _digests(config: Path, paths: list[Path]) -> WeightsDigest:
    content, files = xxhash.xxh3_128(config.read_bytes()), xxhash.xxh3_128()
    stats = [path.stat() for path in paths]
    stride = max(sum(stat.st_size for stat in stats) // _SAMPLES, _SAMPLE_BYTES)
    for path, stat in zip(paths, stats, strict=True):
        files.update(ascii((path.resolve(), stat.st_size, stat.st_mtime_ns)).encode())
        content.update(ascii((path.name, stat.st_size)).encode())
        with path.open("rb", buffering=0) as file:
            for offset in range(0, stat.st_size, stride):
                file.seek(offset)
                content.update(file.read(_SAMPLE_BYTES))
    return WeightsDigest(content.hexdigest(), files.hexdigest())
