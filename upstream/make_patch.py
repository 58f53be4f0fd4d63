"""Writes dist/*.patch: our source as a series of commits on SGLang 1.0.1."""

import ast
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from series import MOVED, NOT_UPSTREAM, PAGES, SERIES, SHARED, Part

ROOT = Path(__file__).parents[1]
SOURCE, TESTS = ROOT / "python/sglang/srt/mem_cache/mla_eviction", ROOT / "test/srt"
PACKAGE = "sglang.srt.mem_cache.mla_eviction"
TEST_HELPERS = "sglang.test.mla_eviction"
CPU_CI = 'register_cpu_ci(est_time=20, suite="base-a-test-cpu")'
GPU_CI = 'register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")'
AUTHOR = ("-c", "user.name=sglang-mla-eviction", "-c", "user.email=noreply@localhost")
LINK = re.compile(r"\]\((?!https?:|#)([^)#]+)")


def absolute_imports(text: str, path: str) -> str:
    """`path` is the file's place in our module, or among our tests."""
    parents = (PACKAGE, *Path(path).parent.parts)

    def resolve(match: re.Match) -> str:
        package = parents[: len(parents) + 1 - len(match[2])]
        return f"{match[1]}from {'.'.join(filter(None, (*package, match[3])))} import"

    text = re.sub(r"^( *)from (\.+)([\w.]*) import", resolve, text, flags=re.M)
    text = re.sub(r"from (sglang_)?mla_eviction\b", f"from {PACKAGE}", text)
    for ours, theirs in MOVED.items():
        text = text.replace(f"{PACKAGE}.{ours}", theirs)
    text = text.replace("from test_", "from test_mla_eviction_")
    return re.sub(r"from (harness|inputs) ", rf"from {TEST_HELPERS}.\1 ", text)


def as_upstream_test(text: str, registration: str = "") -> str:
    if "unittest.TestCase" in text:
        text = text.replace("unittest.TestCase", "CustomTestCase")
        text = _after_imports(text, "from sglang.test.test_utils import CustomTestCase")
    if registration:
        names = ", ".join(re.findall(r"register_\w+", registration))
        imports = "import sys\nimport unittest\nimport pytest\n"
        imports += f"from sglang.test.ci.ci_register import {names}"
        text = _after_imports(text, f"{imports}\n\n{registration}")
        run = "unittest.main()"
        if "\ndef test_" in text:
            run = "sys.exit(pytest.main([__file__]))"
        if "__main__" not in text:
            text += f'\n\nif __name__ == "__main__":\n    {run}\n'
    return text


def _after_imports(text: str, lines: str) -> str:
    *_, last = re.finditer(r"^(from \S+ )?import (\([^)]*\)|.*)\n", text, flags=re.M)
    return f"{text[: last.end()]}{lines}\n{text[last.end() :]}"


def as_mdx(text: str, pages: set[str]) -> str:
    """Leaves out each paragraph that links to a page that SGLang lacks so far."""
    title, *paragraphs = text.removeprefix("# ").split("\n\n")
    body = "\n\n".join(p for p in paragraphs if pages.issuperset(LINK.findall(p)))
    body = LINK.sub(lambda link: f"](./{PAGES[link[1]]}", body)
    return f'---\ntitle: "{title}"\n---\n\n{body.rstrip()}\n'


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
            first = (
                min(n.lineno for n in (node, *vars(node).get("decorator_list", ()))) - 1
            )
            while lines[first - 1].lstrip().startswith("#"):
                first -= 1
            dropped.update(range(first, node.end_lineno))
    return "".join(line for number, line in enumerate(lines) if number not in dropped)


def files_after(done: tuple[Part, ...]) -> dict[str, str]:
    """All of ours in SGLang's tree, once these commits are in."""
    later = {name for part in SERIES[len(done) :] for name in part.names}

    def read(path: Path, name: str) -> str:
        dropped = later if name in SHARED else NOT_UPSTREAM
        return absolute_imports(without(dropped, path.read_text()), name)

    def place(module: str) -> str:
        return f"python/{module.replace('.', '/')}.py"

    files = {place(f"{TEST_HELPERS}.__init__"): '"""Test helpers."""\n'}
    pages = {name for part in done for name in part.docs}
    for part in done:
        for path in (path for pattern in part.source for path in SOURCE.glob(pattern)):
            name = path.relative_to(SOURCE)
            module = ".".join(name.with_suffix("").parts)
            files[place(MOVED.get(module, f"{PACKAGE}.{module}"))] = read(
                path, str(name)
            )
        for name in part.test_helpers:
            text = read((SOURCE if "/" in name else TESTS) / name, name)
            files[place(f"{TEST_HELPERS}.{Path(name).stem}")] = as_upstream_test(text)
        for name in part.tests:
            target = name.replace("test_", "mem_cache/test_mla_eviction_")
            registration = f"{CPU_CI}\n{GPU_CI}" if "kernel" in name else CPU_CI
            text = as_upstream_test(read(TESTS / name, name), registration)
            files[f"test/registered/unit/{target}"] = text
    for name in pages:
        text = as_mdx((ROOT / "docs" / name).read_text(), pages)
        files[f"docs/docs/advanced_features/{PAGES[name]}.mdx"] = text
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
    for stale in output.glob("0*-Feat-*.patch"):
        stale.unlink()
    run("git", "init", "--quiet")
    commit("SGLang 1.0.1")

    ruff = (sys.executable, "-m", "ruff")
    settings = ("--isolated", "--config", 'lint.isort.known-first-party=["sglang"]')
    for count, part in enumerate(SERIES, 1):
        for path, old, new, places in part.edits:
            text = (srt / path).read_text()
            if (found := text.count(old)) != places:
                sys.exit(f"{path} has {found} places like this, not {places}:\n{old}")
            (srt / path).write_text(text.replace(old, new))
        files = files_after(SERIES[:count])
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
    shutil.copy(ROOT / "docs/pull-request.md", output / "RFC.md")
    print(output / "RFC.md", *sorted(output.glob("*.patch")), sep="\n")
