"""Writes dist/*.patch: our source as a series of commits on SGLang 1.0.1."""

import ast
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from series import SERIES, SHARED, Part

ROOT = Path(__file__).parents[1]
MODULE = "python/sglang/srt/mem_cache/mla_eviction"
PACKAGE = "sglang.srt.mem_cache.mla_eviction"
TEST_HELPERS = "sglang.test.mla_eviction"
AUTHOR = ("-c", "user.name=sglang-mla-eviction", "-c", "user.email=noreply@localhost")


def absolute_imports(text: str, path: str) -> str:
    """`path` is the file's place in our module, or among our tests."""
    parents = (PACKAGE, *Path(path).parent.parts)

    def resolve(match: re.Match) -> str:
        package = parents[: len(parents) + 1 - len(match[2])]
        return f"{match[1]}from {'.'.join(filter(None, (*package, match[3])))} import"

    text = re.sub(r"^( *)from (\.+)([\w.]*) import", resolve, text, flags=re.M)
    text = text.replace("sglang_mla_eviction.sim.driver", f"{TEST_HELPERS}.driver")
    text = text.replace("from harness import", f"from {TEST_HELPERS}.harness import")
    return re.sub(r"from (sglang_)?mla_eviction\b", f"from {PACKAGE}", text)


def as_upstream_test(text: str, registration: str = "") -> str:
    if "unittest.TestCase" in text:
        text = text.replace("unittest.TestCase", "CustomTestCase")
        text = _after_imports(text, "from sglang.test.test_utils import CustomTestCase")
    if registration:
        names = ", ".join(re.findall(r"register_\w+", registration))
        imports = f"import unittest\nfrom sglang.test.ci.ci_register import {names}"
        text = _after_imports(text, f"{imports}\n\n{registration}")
        if "unittest.main()" not in text:
            text += '\n\nif __name__ == "__main__":\n    unittest.main()\n'
    return text


def _after_imports(text: str, lines: str) -> str:
    *_, last = re.finditer(r"^(from \S+ )?import (\([^)]*\)|.*)\n", text, flags=re.M)
    return f"{text[: last.end()]}{lines}\n{text[last.end() :]}"


def as_mdx(text: str) -> str:
    """Our pages link to others that SGLang does not have."""
    title, _, body = text.removeprefix("# ").partition("\n")
    body = re.sub(r"\[([^]]+)\]\((?!https?:)[^)]+\)", r"\1", body)
    return f'---\ntitle: "{title}"\n---\n{body}'


def without(names: set[str], text: str) -> str:
    """Drops the definitions of `names`, and the simple statements that use one, with
    the comments above them."""
    lines, dropped = text.splitlines(keepends=True), set()
    for node in ast.walk(ast.parse(text)):
        if not isinstance(node, ast.stmt):
            continue
        parts = [node] if hasattr(node, "body") else ast.walk(node)
        fields = ("id", "attr", "name")
        if any(
            getattr(part, field, None) in names for part in parts for field in fields
        ):
            first = node.lineno - 1
            while lines[first - 1].lstrip().startswith("#"):
                first -= 1
            dropped.update(range(first, node.end_lineno))
    return "".join(line for number, line in enumerate(lines) if number not in dropped)


def new_files(part: Part) -> dict[str, str]:
    def test(name: str) -> str:
        return absolute_imports((ROOT / "test/srt" / name).read_text(), name)

    files = {}
    later = {name for each in SERIES[SERIES.index(part) + 1 :] for name in each.names}
    for pattern in (*part.source, *SHARED):
        for path in sorted((ROOT / MODULE).glob(pattern)):
            name = str(path.relative_to(ROOT / MODULE))
            text = path.read_text()
            if name == "assembly.py" and "Parts" in later:
                continue
            text = without(later, text) if name in SHARED else text
            files[f"{MODULE}/{name}"] = absolute_imports(text, name)
    for path in part.test_helpers:
        text = absolute_imports((ROOT / path).read_text(), Path(path).name)
        text = without({"Metrics", "private_metrics"}, text)
        target = f"python/{TEST_HELPERS.replace('.', '/')}/{Path(path).name}"
        files[target] = as_upstream_test(text)
        files[str(Path(target).with_name("__init__.py"))] = '"""Test helpers."""\n'
    for name, registration in part.tests.items():
        target = name.replace(
            "test_", "test/registered/unit/mem_cache/test_mla_eviction_"
        )
        files[target] = as_upstream_test(test(name), registration)
    for name, page in part.docs.items():
        text = as_mdx((ROOT / "docs" / name).read_text())
        files[f"docs/docs/advanced_features/{page}.mdx"] = text
    return files


def write_series(output: Path, tree: Path) -> None:
    def run(*command: str) -> None:
        subprocess.run(command, cwd=tree, check=True, stdout=subprocess.DEVNULL)

    def commit(message: str) -> None:
        run(
            "git",
            "add",
            "python",
            *(d for d in ("test", "docs") if (tree / d).exists()),
        )
        run("git", *AUTHOR, "commit", "--no-gpg-sign", "-m", message)

    installed = Path(importlib.util.find_spec("sglang").origin).parent / "srt"
    srt = tree / "python/sglang/srt"
    for path in {edit.path for part in SERIES for edit in part.edits}:
        (srt / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(installed / path, srt / path)
    run("git", "init", "--quiet")
    commit("SGLang 1.0.1")

    ruff = (sys.executable, "-m", "ruff")
    settings = ("--isolated", "--config", 'lint.isort.known-first-party=["sglang"]')
    for part in SERIES:
        for path, old, new in part.edits:
            text = (srt / path).read_text()
            if text.count(old) != 1:
                sys.exit(
                    f"{path} has {text.count(old)} places like this, not one:\n{old}"
                )
            (srt / path).write_text(text.replace(old, new))
        files = new_files(part)
        for path, text in files.items():
            (tree / path).parent.mkdir(parents=True, exist_ok=True)
            (tree / path).write_text(text)
        code = [path for path in files if path.endswith(".py")]
        run(*ruff, "check", *settings, "--select", "I,F", "--fix", *code)
        run(*ruff, "format", *settings, *code)
        commit(part.message)
    run(
        "git",
        "format-patch",
        f"-{len(SERIES)}",
        "--zero-commit",
        "--no-signature",
        "-o",
        str(output),
    )


if __name__ == "__main__":
    output = Path(sys.argv[1] if sys.argv[1:] else ROOT / "dist").resolve()
    with tempfile.TemporaryDirectory() as folder:
        write_series(output, Path(folder))
    print(*sorted(output.glob("*.patch")), sep="\n")
