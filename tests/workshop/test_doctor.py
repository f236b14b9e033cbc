import json
import sys

import torch

from gradclinic.cli import main
from gradclinic.workshop import doctor


def test_a_working_machine_is_ready(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert f"torch {torch.__version__.split('+')[0]}" in printed
    assert "two ranks ran an all-reduce; backend " in printed
    assert printed.endswith("Ready for the workshop.\n")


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
