"""Fixtures that several files of tests share."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def tools():
    """Import a script from tools/ by name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "tools")
        yield importlib.import_module


@pytest.fixture
def gpus(request):
    """How many GPUs torch can use. Skips the test if that is fewer than its mark asks for: `gpu(2)`."""
    import torch

    (wanted,) = request.node.get_closest_marker("gpu").args or (1,)
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if found < wanted:
        pytest.skip(f"needs {wanted} usable CUDA device(s); found {found}")
    return found


@pytest.fixture(scope="session")
def run_elsewhere(tmp_path_factory):
    """Run a program on a stand-in for another machine, and return what it printed.

    `pretence` runs first in the program's process, and in every Python that it starts.
    """

    def run(pretence, program):
        folder = tmp_path_factory.mktemp("elsewhere")
        (folder / "sitecustomize.py").write_text(pretence)
        (folder / "program.py").write_text(program)
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        command, environment = [sys.executable, folder / "program.py"], {**os.environ, "PYTHONPATH": path}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
