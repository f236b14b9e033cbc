"""On GPUs, DataParallel's replicas are threads. The lessons must print the same there."""

from pathlib import Path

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
def test_strict_nbval_passes(path, monkeypatch, assert_nbval_passes):
    monkeypatch.setenv("PYTHONSTARTUP", str(STARTUP))
    assert_nbval_passes(path)
