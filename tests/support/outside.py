"""Programs and packages that only `make test-real` needs."""

import importlib
import os
import shutil
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tickwork-tests"


def unavailable(reason):
    """Skips the test on a developer's machine. In CI it fails, since a skip there would pass for a success."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def program(name):
    """The path of an outside program, from PATH, the system's sbin folders or where `.ci/install` puts it."""
    folders = [
        *os.get_exec_path(),
        "/usr/sbin",
        "/sbin",
        *(str(CACHE / each / "bin") for each in ("llama.cpp", "ollama", "geckodriver")),
    ]
    return shutil.which(name, path=os.pathsep.join(folders)) or unavailable(
        f"{name} is not installed. docs/development.md says where to get it."
    )


def package(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        unavailable(f"The Python package {error.name} is not installed. `make test-real` installs it.")
