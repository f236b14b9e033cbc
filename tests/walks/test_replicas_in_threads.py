"""On GPUs, DataParallel's replicas are threads. The lessons must print the same there."""

import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

pytestmark = [pytest.mark.walk, pytest.mark.pinned]

STARTUP = Path(__file__).with_name("replicas_in_threads.py")
LESSONS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def test_a_kernel_takes_up_the_stand_in(fresh_kernel, monkeypatch):
    monkeypatch.setenv("PYTHONSTARTUP", str(STARTUP))
    with fresh_kernel() as learner:
        shown = learner.sees("gradclinic.DataParallel(torch.nn.Linear(1, 1))(torch.ones(2, 3))")
    assert shown.startswith("RuntimeError: Caught RuntimeError in replica 0 on device 0.")


@pytest.mark.parametrize(
    "path",
    [path for path in LESSONS if "gradclinic.DataParallel(" in path.read_text()],
    ids=lambda path: path.stem,
)
def test_strict_nbval_passes(path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--nbval", path]
    environment = {**os.environ, "PYTHONSTARTUP": str(STARTUP)}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    cells = sum(cell.cell_type == "code" for cell in nbformat.read(path, as_version=4).cells)
    assert f"\n{cells} passed" in run.stdout, run.stdout
