"""Installs an archive's requirements, where the config has install_py_dep_per_model=true.

TorchServe would run pip on one of its network threads, and so stall the streams of other models.
"""

import subprocess
import sys
from pathlib import Path

from tsllm.errors import ModelError
from tsllm.torchserve.family import die_with_parent
from tsllm.torchserve.process import child_environment

_LAST_LINES = 5


def install_requirements(requirements: Path, folder: Path) -> None:
    """Into the model's own folder, as TorchServe does, where no other model sees them."""
    result = subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", folder, "-r", requirements],
        cwd=folder,  # a requirement may be a wheel in the archive
        env=child_environment() | {"PIP_DISABLE_PIP_VERSION_CHECK": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
        preexec_fn=die_with_parent,
    )
    if result.returncode:
        last_words = " ".join(result.stderr.splitlines()[-_LAST_LINES:])
        raise ModelError(f"pip could not install the archive's {requirements.name}: {last_words}")
