"""`make test-gpu` never calls a run a success unless checks ran and passed."""

import pytest

SUITE = """
import pytest

def test_right():
    assert 1 + 1 == 2

def test_wrong():
    raise RuntimeError("NCCL went wrong\\nat length")

@pytest.mark.skip(reason="needs 2 GPUs")
def test_big(): ...
"""


@pytest.fixture
def check_gpus(tools, tmp_path, monkeypatch):
    (tmp_path / "test_suite.py").write_text(SUITE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return tools("check_gpus")


def test_the_summary_names_each_failure_and_why_tests_were_skipped(check_gpus):
    assert check_gpus.run_pytest("suite") == (
        False,
        [
            "suite: 1 passed, 1 failed, 1 skipped",
            "  FAILED test_suite test_wrong: RuntimeError: NCCL went wrong",
            "  skipped 1: needs 2 GPUs",
        ],
    )


@pytest.mark.parametrize(
    ("arguments", "passes"), [("-k right", True), ("-k big", False), ("--no-such-option", False)]
)
def test_a_suite_passes_only_if_a_test_did(check_gpus, arguments, passes):
    passed, lines = check_gpus.run_pytest("suite", *arguments.split())
    assert passed == passes
    assert any("FAILED" in line for line in lines) != passes


def test_a_gpu_that_is_listed_but_unusable_is_refused(check_gpus, monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert check_gpus.main() == 2
    assert "Nothing was checked" in capsys.readouterr().err


@pytest.mark.parametrize(("lessons_pass", "status"), [(True, 0), (False, 1)])
def test_the_report_has_the_machine_and_every_suite(check_gpus, monkeypatch, capsys, lessons_pass, status):
    monkeypatch.setattr(check_gpus, "usable_gpus", lambda: 1)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda index: "a stand-in")
    monkeypatch.setattr(check_gpus, "run_pytest", lambda title, *_: (True, [title]))
    monkeypatch.setattr(check_gpus, "run_lessons", lambda: (lessons_pass, ["the lessons"]))
    assert check_gpus.main() == status
    report = capsys.readouterr().out.split("```")[1]
    for words in ("GPUs: a stand-in", "tests that need a GPU", "the lessons", "With one GPU"):
        assert words in report
