"""On a busy machine, ranks fall behind each other. The error that a lesson shows must not depend on that."""

from pathlib import Path

import pytest

pytestmark = [pytest.mark.walk, pytest.mark.pinned]

STARTUP = Path(__file__).with_name("lagging_rank.py")
LESSONS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


@pytest.fixture(autouse=True)
def rank_0_lags(monkeypatch):
    """Rank 0 is the one that a tie names, so it is the one to hold back."""
    monkeypatch.setenv("PYTHONSTARTUP", str(STARTUP))
    monkeypatch.setenv("LAGGING_RANK", "0")


def test_a_kernel_takes_up_the_lag(fresh_kernel):
    count_hooks = "lambda rank: len(torch.nn.modules.module._global_forward_pre_hooks)"
    with fresh_kernel() as learner:
        assert learner.sees(f"import gradclinic, torch; gradclinic.run_ranks({count_hooks})") == "[1, 0]\n"


@pytest.mark.parametrize(
    "path",
    [path for path in LESSONS if '"ename": "RankError"' in path.read_text()],
    ids=lambda path: path.stem,
)
def test_strict_nbval_passes(path, assert_nbval_passes):
    assert_nbval_passes(path)
