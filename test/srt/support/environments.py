"""Fresh Python environments, outside the checkout."""

import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[3]
SITE = Path(sysconfig.get_path("purelib"))


def run(*command, cwd):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def new_environment(folder, editable):
    """Returns its Python, and where it finds SGLang."""
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    site = next(folder.glob("env/lib/*/site-packages"))
    for entry in SITE.iterdir():
        if "mla_eviction" not in entry.name and entry.name not in (
            "sglang",
            "__pycache__",
        ):
            (site / entry.name).symlink_to(entry)
    home = folder / "source" if editable else site
    home.mkdir(exist_ok=True)
    (home / "sglang").symlink_to(SITE / "sglang")
    if editable:
        (site / "editable_sglang.pth").write_text(f"{home}\n")
    return folder / "env/bin/python", site, home
