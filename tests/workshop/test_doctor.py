import json
import os
import sys

import pytest
import torch

from gradclinic.cli import main
from gradclinic.ranks import RankError, launch
from gradclinic.workshop import doctor


def test_a_working_machine_is_ready(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert f"torch {torch.__version__.split('+')[0]}" in printed
    assert "two ranks ran a DDP backward; backend " in printed
    assert printed.endswith("Ready for the workshop.\n")


def run_check(name):
    return next(check for title, check, _ in doctor.CHECKS if title == name)()


def test_a_machine_whose_ranks_abort_in_backward_is_not_ready(monkeypatch):
    def launch_broken(fn, ranks):
        def broken(rank):
            torch.Tensor.backward = lambda self: os.abort()
            return fn(rank)

        return launch(broken, ranks)

    monkeypatch.setattr(doctor, "launch", launch_broken)
    with pytest.raises(RankError, match="aborted in native code"):
        run_check("ranks")


def test_gpus_that_torch_counts_but_cannot_use_are_no_failure(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run_check("devices").startswith("no GPU that this torch and this driver can use")


def test_each_failure_gets_advice_and_the_other_checks_still_run(tmp_path, monkeypatch, capsys):
    elsewhere = f"import sys; sys.prefix = {str(tmp_path)!r}"
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}", "-c", elsewhere]
    (tmp_path / "kernels/python3").mkdir(parents=True)
    spec = {"argv": argv, "display_name": "another environment", "language": "python"}
    (tmp_path / "kernels/python3/kernel.json").write_text(json.dumps(spec))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "torchviz", None)
    monkeypatch.setitem(sys.modules, "ipywidgets", None)

    assert doctor.doctor() == 1
    printed = capsys.readouterr().out
    failed = [line.split()[1] for line in printed.splitlines() if line.startswith("FAIL")]
    assert failed == ["graph", "widgets", "kernel"]
    assert printed.count("To fix: run `") == 3
    assert f"the python3 kernel runs in {tmp_path}" in printed
    assert "ok    ranks" in printed
