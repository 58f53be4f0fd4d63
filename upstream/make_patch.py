"""Writes dist/*.patch, the commits of series.toml on SGLang 1.0.1, and the RFC."""

import ast
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

HERE, ROOT = Path(__file__).parents[:2]
SOURCE, TESTS = ROOT / "python/sglang/srt/mem_cache/mla_eviction", ROOT / "test/srt"
SERIES = tomllib.loads((HERE / "series.toml").read_text())
PACKAGE, SUPPORT = "sglang.srt.mem_cache.mla_eviction", "sglang.test.mla_eviction"
CPU_CI = 'register_cpu_ci(est_time=20, suite="base-a-test-cpu")'
GPU_CI = 'register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")'
AUTHOR = "-c", "user.name=sglang-mla-eviction", "-c", "user.email=noreply@localhost"
GIT = "git", *AUTHOR, "-c", "commit.gpgsign=false"
LINK = re.compile(r"\]\((?!https?:|#)([^)#]+)")


def select(folder: Path, commits: list[dict], key: str) -> list[Path]:
    found = {glob: [*folder.glob(glob)] for c in commits for glob in c.get(key, ())}
    if unmatched := [glob for glob, paths in found.items() if not paths]:
        sys.exit(f"{folder} has nothing like {unmatched}. Update series.toml.")
    return [path.relative_to(folder) for paths in found.values() for path in paths]


def absolute_imports(text: str, package: str = PACKAGE) -> str:
    def resolve(match: re.Match) -> str:
        return f"{match[1]}from {importlib.util.resolve_name(match[2], package)} import"

    text = re.sub(r"^( *)from (\.[\w.]*) import", resolve, text, flags=re.M)
    text = re.sub(r"from (sglang_)?mla_eviction\b", f"from {PACKAGE}", text)
    for ours, theirs in SERIES["moved"].items():
        text = re.sub(rf"from {PACKAGE}.{ours}\b", f"from {theirs}", text)
        whole = (
            " import ".join(n.rsplit(".", 1)) for n in (f"{PACKAGE}.{ours}", theirs)
        )
        text = text.replace(f"from {next(whole)}\n", f"from {next(whole)}\n")
    return text.replace("from support.", f"from {SUPPORT}.")


def feature_list(text: str, held: list[Path]) -> str:
    """The registry, with the import and the line of each feature that is `held`."""
    for match in re.finditer(r"^from \.(\w+) import (.*)\n", text, re.M):
        if Path("features", f"{match[1]}.py") not in held:
            names = match[2].replace(", ", "|")
            text = re.sub(rf"( +#.*\n)* +({names}),\n", "", text.replace(match[0], ""))
    return text


def without(text: str, part: str) -> str:
    """Leaves out a definition with the comments above it, or else this exact text."""
    if not part.isidentifier():
        if part not in text:
            sys.exit(f"The source no longer has {part!r}. Update series.toml.")
        return text.replace(part, "")
    top = ast.parse(text).body
    members = (n for each in top if isinstance(each, ast.ClassDef) for n in each.body)
    (node,) = (n for n in (*top, *members) if defined_name(n) == part)
    lines = text.splitlines(keepends=True)
    start = node.lineno - 1
    while lines[start - 1].lstrip().startswith(("#", "@")):
        start -= 1
    return "".join(lines[:start] + lines[node.end_lineno :])


def defined_name(node: ast.stmt) -> str | None:
    match node:
        case ast.FunctionDef(name) | ast.AnnAssign(ast.Name(name)):
            return name
        case ast.Assign([ast.Name(name)]):
            return name


def module_name(name: str) -> str:
    for ours, theirs in SERIES["moved"].items():
        if f"{name}.".startswith(f"{ours}."):
            return theirs + name.removeprefix(ours)
    return f"{PACKAGE}.{name}"


def as_test(text: str, registration: str) -> str:
    """A test in the form that SGLang's CI collects and runs."""
    text = text.replace("unittest.TestCase", "CustomTestCase")
    *_, last = re.finditer(r"^(from \S+ )?import (\([^)]*\)|.*)\n", text, re.M)
    # Ruff sorts these, and drops the ones that are unused.
    imports = "import sys\nimport pytest\nfrom sglang.test.ci.ci_register import "
    imports += "register_cpu_ci, register_cuda_ci\n"
    imports += "from sglang.test.test_utils import CustomTestCase\n"
    text = f"{text[: last.end()]}{imports}\n{registration}\n{text[last.end() :]}"
    if registration and "__main__" not in text:
        text += '\nif __name__ == "__main__":\n    sys.exit(pytest.main([__file__]))\n'
    return absolute_imports(text)


def as_mdx(text: str, pages: dict[str, str], later: list[dict]) -> str:
    """Leaves out the `later` commits' sections, the lines that link to those, and each
    paragraph that links to a page that SGLang lacks so far."""
    for heading in (h for commit in later for h in commit.get("sections", ())):
        link = rf"^.*\(#{heading.lower().replace(' ', '-')}\).*\n"
        text = re.sub(rf"^## {heading}\n((?!## ).*\n)*|{link}", "", text, flags=re.M)
    title, *paragraphs = text.removeprefix("# ").split("\n\n")
    body = "\n\n".join(p for p in paragraphs if pages.keys() >= {*LINK.findall(p)})
    body = LINK.sub(lambda link: f"](./{pages[link[1]]}", body)
    return f'---\ntitle: "{title}"\n---\n\n{body.rstrip()}\n'


def copies(commits: list[dict]) -> dict[str, str]:
    """Our files by their paths in SGLang's tree, once these commits are in."""
    files, modules, held = {}, {}, select(SOURCE, commits, "source")
    later = SERIES["commit"][len(commits) :]
    for path in held:
        text, name = (SOURCE / path).read_text(), ".".join(path.with_suffix("").parts)
        text = feature_list(text, held) if name == "features.registry" else text
        for part in (p for c in later for p in c.get("parts", {}).get(str(path), ())):
            text = without(text, part)
        text = absolute_imports(text, ".".join((PACKAGE, *path.parent.parts)))
        modules[module_name(name)] = text
    for path in (tests := select(TESTS, commits, "tests")):
        text = (TESTS / path).read_text()
        used = {
            Path(f"support/{n}.py") for n in re.findall(r"from support\.(\w+)", text)
        }
        tests += sorted({*used, Path("support/__init__.py")} - {*tests})
        if path.parent.name == "support":
            modules[f"{SUPPORT}.{path.stem}"] = (
                as_test(text, "") if "import" in text else text
            )
        else:
            name = path.name.replace("test_", "mem_cache/test_mla_eviction_", 1)
            uses_gpu = "cuda.is_available" in text
            registration = f"{CPU_CI}\n{GPU_CI}" if uses_gpu else CPU_CI
            files[f"test/registered/unit/{name}"] = as_test(text, registration)
    pages = {ours: name for c in commits for ours, name in c.get("docs", {}).items()}
    for ours, name in pages.items():
        text = as_mdx((ROOT / "docs" / ours).read_text(), pages, later)
        files[f"docs/docs/advanced_features/{name}.mdx"] = text
    return files | {f"python/{m.replace('.', '/')}.py": t for m, t in modules.items()}


def write_series(output: Path, tree: Path) -> None:
    def run(*command: str | Path) -> None:
        subprocess.run(command, cwd=tree, check=True)

    def commit(message: str, files: dict[str, str]) -> None:
        for path, text in files.items():
            (tree / path).parent.mkdir(parents=True, exist_ok=True)
            (tree / path).write_text(text)
        run(*GIT, "add", "--force", ".")
        run(*GIT, "commit", "--quiet", "-m", message)

    site = Path(importlib.util.find_spec("sglang").origin).parents[1]
    patches = {path.name: path.read_text() for path in HERE.glob("*.patch")}
    edited = re.findall(r"^--- a/python/(.*)", "".join(patches.values()), re.M)
    run(*GIT, "init", "--quiet")
    commit("SGLang 1.0.1", {f"python/{p}": (site / p).read_text() for p in edited})
    for count, entry in enumerate(commits := SERIES["commit"], 1):
        if "patch" in entry:
            run(*GIT, "apply", HERE / entry["patch"])
        message = entry.get("message") or patches[entry["patch"]]
        commit(message.partition("\ndiff --git")[0], files := copies(commits[:count]))
        if code := [path for path in files if path.endswith(".py")]:
            ruff = (sys.executable, "-m", "ruff", "--quiet", "--isolated")
            first_party = ("--config", 'lint.isort.known-first-party=["sglang"]')
            run(*ruff, "check", "-n", *first_party, "--select=I,F", "--fix", *code)
            run(*ruff, "format", "-n", *code)
            run(*GIT, "commit", "--quiet", "-a", "--amend", "--no-edit")
    options = ("--quiet", "--zero-commit", "--no-signature", "-o", output)
    run(*GIT, "format-patch", f"-{len(commits)}", *options)


if __name__ == "__main__":
    output = Path(sys.argv[1] if sys.argv[1:] else ROOT / "dist").resolve()
    for stale in output.glob("0*.patch"):
        stale.unlink()
    with tempfile.TemporaryDirectory() as folder:
        write_series(output, Path(folder))
    rfc = shutil.copy(HERE / "RFC.md", output)
    print(rfc, *sorted(output.glob("*.patch")), sep="\n")
