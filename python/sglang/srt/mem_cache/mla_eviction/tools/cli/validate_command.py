"""Prove that the flag leaves outputs alone. Other flags are passed to SGLang."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ...config import CONFIG_FLAG
from ...plugin.compatibility import check_sglang_version
from ..reports.validate_report import SIDES, describe
from .options import MODEL_HELP, Add, add_server_url, number, show

TIE_MARGIN = 0.25


def add_arguments(add: Add) -> None:
    add(
        "--mode",
        choices=("validate", *SIDES, "compare"),
        default="validate",
        help="validate runs two Engines in turn; baseline and patched each query a "
        "running server; compare compares those two saved runs",
    )
    add(
        "--model",
        "--model-path",
        default="deepseek-ai/DeepSeek-V2-Lite",
        help=MODEL_HELP,
    )
    add("--tp", type=number(int, 1), default=1, help="tensor parallel size")
    add_server_url(add)
    add("--max-new-tokens", type=number(int, 1), default=16, help="tokens per answer")
    add(
        "--num-prompts",
        type=number(int, 1),
        help="how many prompts to send; by default, two pools' worth",
    )
    add(
        "--tie-margin",
        type=number(float, 0),
        default=TIE_MARGIN,
        help="tokens closer than this in log-probability are a near tie; 0 is strict",
    )
    add(
        "--output-dir",
        type=Path,
        default=Path("mla-validation"),
        help="the folder for the saved runs and report.json",
    )
    add(CONFIG_FLAG, metavar="JSON", help="the flag's config, for the patched Engine")


def takes_sglang_flags(options: argparse.Namespace) -> bool:
    return options.mode == "validate"


def run(options: argparse.Namespace, sglang_flags: Sequence[str]) -> int:
    from .. import validate

    mode, folder = options.mode, options.output_dir
    if mode != "compare":
        folder.mkdir(parents=True, exist_ok=True)
    # A stale report must not be mistaken for this run's result.
    (folder / "report.json").unlink(missing_ok=True)

    def save(side: str, server: validate.Server) -> validate.Run:
        done = validate.run(server, side, options.max_new_tokens, options.num_prompts)
        (folder / f"{side}.json").write_bytes(msgspec.json.encode(done))
        return done

    if mode in SIDES:
        server = validate.HttpServer(
            options.server_url, os.environ.get("SGLANG_API_KEY")
        )
        show(options, save(mode, server).side, f"Saved {folder / mode}.json")
        return 0
    if mode == "validate":
        check_sglang_version()
        flags = ["--model-path", options.model, f"--tp-size={options.tp}"]
        flags += sglang_flags
        for side in SIDES:
            config = options.mla_eviction_config
            with validate.start_engine(flags, side == "patched", config) as engine:
                save(side, engine)

    runs = [validate.load_run(folder / f"{side}.json") for side in SIDES]
    report = validate.compare(runs[0], runs[1], options.tie_margin)
    (folder / "report.json").write_text(json.dumps(report, indent=2))
    show(options, report, describe(report))
    return 0 if report["passed"] else 1
