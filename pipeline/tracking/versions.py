"""The versions of the code and the libraries, as a run's tags."""

import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from pipeline.version import __version__

LIBRARIES = ("torch", "torchvision", "pytorch-lightning", "ray", "mlflow", "optuna", "numpy")


@cache
def get_version_tags() -> dict[str, str]:
    """Return the versions of Python, this project and LIBRARIES, and the git commit if any."""
    tags = {"version.python": platform.python_version(), "version.capsnet": __version__}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            tags[f"version.{name}"] = version(name)
    root = Path(__file__).parents[2]
    if (root / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
            output = subprocess.check_output(
                command, cwd=root, stderr=subprocess.DEVNULL, text=True
            )
            commit, _, dirty = output.strip().partition("-")
            tags |= {"mlflow.source.git.commit": commit, "version.modified": str(bool(dirty))}
    return tags
