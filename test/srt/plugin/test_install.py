"""Installs with pip into fresh environments, outside the checkout.

Each borrows SGLang's dependencies from this one, so that nothing large is fetched.
"""

import shutil
import sys
import zipfile

import pytest
from support.environments import ROOT, new_environment, run
from support.harness import FLAG
from support.inputs import model_folder

pytestmark = pytest.mark.slow

BUILD_CACHE = """
import sys
from sglang_mla_eviction.tools.replay.driver import build_cache, publish_server_args
cache = build_cache(publish_server_args(*sys.argv[1:]), 64, 64)
print(type(cache).__name__, sys.modules["sglang_mla_eviction"].__file__)
print(sys.modules["sglang"].__file__)
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "python", folder / "python")
    for name in ("setup.py", "pyproject.toml", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    run("git", *identity, "commit", "-m", "test", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=repository)
    return next((repository / "dist").glob("*.whl"))


def test_the_wheel_holds_our_package_alone_and_requires_nothing(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(
            next(n for n in names if n.endswith("METADATA"))
        ).decode()
    assert all(name.startswith("sglang_mla_eviction") for name in names)
    required = [line for line in metadata.splitlines() if "Requires-Dist" in line]
    assert all("extra ==" in line for line in required)


@pytest.mark.parametrize(
    "source, editable",
    [
        ("wheel", True),
        pytest.param("git", False, marks=pytest.mark.matrix),
        pytest.param("wheel", False, marks=pytest.mark.matrix),
        pytest.param("git", True, marks=pytest.mark.matrix),
    ],
)
def test_install_use_and_uninstall(source, editable, repository, wheel, tmp_path):
    python, site, home = new_environment(tmp_path, editable)
    before = sorted(site.iterdir())
    target = wheel if source == "wheel" else f"git+file://{repository}"
    pip = (python, "-B", "-m", "pip")
    run(*pip, "install", "--no-index", "--no-build-isolation", target, cwd=tmp_path)

    printed = run(python, "-B", "-c", BUILD_CACHE, model_folder(), FLAG, cwd=tmp_path)
    assert printed.split()[-3:] == [
        "MLARadixCache",
        str(site / "sglang_mla_eviction/__init__.py"),
        str(home / "sglang/__init__.py"),
    ]
    run(*pip, "uninstall", "--yes", "sglang-mla-eviction", cwd=tmp_path)
    assert sorted(site.iterdir()) == before
