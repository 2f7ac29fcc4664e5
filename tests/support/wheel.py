"""Install the package as a user would get it, away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def copy_of_source(folder):
    """A build leaves files in its source folder."""
    for name in ("labinstruct", "recipes"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def install_wheel(folder):
    """Return the folder for PYTHONPATH. The dependencies are those of this environment."""
    pip, source = [sys.executable, "-m", "pip", "-q"], copy_of_source(folder / "source")
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, source], check=True)
    shutil.rmtree(source)
    [wheel] = folder.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", folder / "site", wheel], check=True)
    return folder / "site"
