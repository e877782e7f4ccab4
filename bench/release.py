"""Release 0.1.0, taken from the repository's history and imported under another name, to race against."""

import io
import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

COMMIT, NAME = "cbf318b", "tversky_release"
_FOLDER = tempfile.TemporaryDirectory()


@cache
def binary():
    command = "git", "archive", COMMIT, "tversky_kernels"
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {COMMIT} in the history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        for file in files:
            if file.name.endswith(".py"):
                path = Path(_FOLDER.name, NAME, *Path(file.name).parts[1:])
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(files.extractfile(file).read().replace(b"tversky_kernels", NAME.encode()))
    sys.path.append(_FOLDER.name)
    return import_module(f"{NAME}.binary")
