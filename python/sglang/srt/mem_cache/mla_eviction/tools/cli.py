"""The `sglang-mla-eviction` command. Each subcommand imports SGLang when it runs."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import json
import logging
import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from ..config import CONFIG_FLAG, FLAG, parse_config
from ..plugin import check_seams, check_sglang_version
from ..plugin.config import PluginConfig
from ..traces.mooncake import MS_PER_UNIT, read_trace
from .reports import JSON_VERSION
from .reports.validation import SIDES

DEFAULT_POLICIES = ("ours", "lru", "slru", "lfu", "clairvoyant", "never-evict")
MORE_POLICIES = ("tlru", "cost-idle", "evict-less")
MAX_POOL_TOKENS = 1 << 27
MAX_MEMORY_GIB = 1 << 20
_MODEL_HELP = "a folder with config.json or params.json, or a hub name"


def _number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not low <= (value := kind(text)) < high:
            limit = f" and below {high:,}" if high < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {low}{limit}")
        return value

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sglang-mla-eviction",
        description=f"Tools for SGLang's {FLAG}.",
        epilog="Exit status: 0 for success, 1 for a failed validation, 2 for an error.",
    )
    version = importlib.metadata.version(parser.prog)
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    commands = parser.add_subparsers(required=True, dest="command")

    def command(run: Callable[..., int], text: str) -> Callable[..., Any]:
        name = run.__name__.lstrip("_")
        sub = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        sub.set_defaults(run=run)
        sub.add_argument("--json", action="store_true", help="print JSON, for scripts")

        def add(*names: str, help: str, **options: Any) -> None:
            shown = " (default: %(default)s)" if "default" in options else ""
            sub.add_argument(*names, help=help + shown, **options)

        return add

    add = command(
        _validate,
        "Prove that the flag leaves outputs alone. Other flags are passed to SGLang.",
    )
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
        help=_MODEL_HELP,
    )
    add("--tp", type=_number(int, 1), default=1, help="tensor parallel size")
    add(
        "--server-url",
        default="http://127.0.0.1:30000",
        help="the running server; $SGLANG_API_KEY is sent if set",
    )
    add("--max-new-tokens", type=_number(int, 1), default=16, help="tokens an answer")
    add("--num-prompts", type=_number(int, 1), help="by default, two pools' worth")
    add(
        "--tie-margin",
        type=_number(float, 0),
        default=0.25,
        help="tokens closer than this in log-probability are a near tie; 0 is strict",
    )
    add(
        "--output-dir",
        type=Path,
        default=Path("mla-validation"),
        help="for the runs and report.json",
    )
    add(CONFIG_FLAG, metavar="JSON", help="for the patched Engine")

    add = command(_plan, "Show what a model's latents take and cost. Needs no weights.")
    add("--model-path", required=True, help=_MODEL_HELP)
    add(
        "--kv-dtype",
        default="bf16",
        help="of the pool: bf16, fp8, fp4, or a value of SGLang's --kv-cache-dtype",
    )
    add(
        "--memory-gib",
        type=_number(float, 0, MAX_MEMORY_GIB),
        default=40.0,
        help="KV memory on one GPU",
    )

    add = command(
        _replay, "Compare eviction policies on a trace. Needs no GPU or weights."
    )
    add("trace", type=Path, help="Mooncake or Bailian JSON lines, optionally .gz")
    add("--model-path", required=True, help=_MODEL_HELP)
    add(
        "--pool-tokens",
        type=_number(int, 1, MAX_POOL_TOKENS),
        nargs="+",
        required=True,
        metavar="N",
        help="pool sizes to try",
    )
    add("--page-size", type=_number(int, 1), default=64, help="as on the server")
    add(
        "--policies",
        nargs="+",
        choices=DEFAULT_POLICIES + MORE_POLICIES,
        default=DEFAULT_POLICIES,
        metavar="NAME",
        help=f"also: {', '.join(MORE_POLICIES)}",
    )
    add(
        "--block-size",
        type=_number(int, 1),
        help="tokens a hash id; by default 512, 16 for Bailian, or as recorded",
    )
    add(
        "--time-unit",
        choices=MS_PER_UNIT,
        help="of timestamps; by default ms, or s for Bailian",
    )
    add("--ms-per-token", type=_number(float, 0), default=20.0, help="decode speed")
    add(CONFIG_FLAG, metavar="JSON", help="for `ours`, as on the server")
    add(
        "--plot",
        type=Path,
        metavar="FILE.png",
        help="draw saved compute against pool size",
    )
    return parser


def _show(options: argparse.Namespace, data: Any, text: str) -> None:
    print(json.dumps(msgspec.to_builtins(data), indent=2) if options.json else text)


def _validate(options: argparse.Namespace, sglang_flags: Sequence[str]) -> int:
    from . import validate
    from .reports.validation import describe

    mode, folder = options.mode, options.output_dir
    if mode != "compare":
        folder.mkdir(parents=True, exist_ok=True)
    # An old verdict must not pass for this run's.
    (folder / "report.json").unlink(missing_ok=True)

    def run(side: str, server: Any) -> validate.Run:
        done = validate.run(server, side, options.max_new_tokens, options.num_prompts)
        (folder / f"{side}.json").write_bytes(msgspec.json.encode(done))
        return done

    if mode in SIDES:
        server = validate.HttpServer(
            options.server_url, os.environ.get("SGLANG_API_KEY")
        )
        _show(options, run(mode, server).side, f"Saved {folder / mode}.json")
        return 0
    if mode == "validate":
        check_sglang_version()
        flags = [
            "--model-path",
            options.model,
            "--tp-size",
            str(options.tp),
            *sglang_flags,
        ]
        for side in SIDES:
            config = options.mla_eviction_config
            with validate.start_engine(flags, side == "patched", config) as engine:
                run(side, engine)

    runs = [validate.load_run(folder / f"{side}.json") for side in SIDES]
    report = validate.compare(runs[0], runs[1], options.tie_margin)
    (folder / "report.json").write_text(json.dumps(report, indent=2))
    _show(options, report, describe(report))
    return 0 if report["passed"] else 1


def _plan(options: argparse.Namespace, _: Sequence[str]) -> int:
    from .reports.plan import describe

    report: dict[str, Any] = {"version": JSON_VERSION, "model": options.model_path}
    try:
        check_sglang_version()
        check_seams()
    except ValueError as reason:
        report |= {"active": False, "reason": str(reason)}
    else:
        from .plan import plan

        report |= plan(options.model_path, options.kv_dtype, options.memory_gib)
    _show(options, report, describe(report))
    return 0


def _replay(options: argparse.Namespace, _: Sequence[str]) -> int:
    if options.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib. Run: pip install matplotlib")
    parse_config(options.mla_eviction_config, PluginConfig)
    trace = read_trace(options.trace, options.block_size, options.time_unit)
    check_sglang_version()
    from ..sim import replay
    from .reports.replay import plot, table

    policies = dict(replay.POLICIES)
    if (config := options.mla_eviction_config) is not None:
        policies["ours"] = replay.Policy((FLAG, CONFIG_FLAG, config))
    results = [
        replay.replay(
            trace,
            options.model_path,
            pool_tokens,
            name,
            policies[name],
            options.page_size,
            options.ms_per_token,
        )
        for pool_tokens in options.pool_tokens
        for name in options.policies
    ]
    _show(options, {"version": JSON_VERSION, "results": results}, table(results))
    if options.plot:
        plot({options.trace.name: results}, options.plot)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, others = parser.parse_known_args(argv)
    if others and getattr(options, "mode", None) != "validate":
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    if options.command != "validate":
        # SGLang remarks on the missing GPU, which these commands do not need.
        warnings.filterwarnings("ignore", module="sglang[.]")
        logging.getLogger("sglang").setLevel(logging.ERROR)
    try:
        return options.run(options, others)
    except (ValueError, OSError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2
