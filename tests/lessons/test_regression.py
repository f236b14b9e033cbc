"""The lessons are regression tests: show that they can fail, and that storing outputs is repeatable."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def excerpt(path, *edits):
    """Lesson 2 up to its first printed numbers, with stored outputs, and with `edits` made to its code."""
    notebook = nbformat.read(NOTEBOOKS / "02_graph_freed.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells = [code[0], code[1], next(cell for cell in code if "bytes saved" in cell.source)]
    for index, old, new in edits:
        assert old in notebook.cells[index].source
        notebook.cells[index].source = notebook.cells[index].source.replace(old, new)
    nbformat.write(notebook, path)
    return path


ERROR_GOES = (1, "kl(student_logits, teacher_logits)", "kl(student_logits, teacher_logits.detach())")
OTHER_ERROR = (1, "teacher_loss.backward()", "teacher_loss.backward(retain_graph=True)")
NUMBER_CHANGES = (2, "model.teacher(x), y", "model.teacher(x[:8]), y[:8]")


@pytest.mark.pinned
def test_strict_nbval_fails_when_an_error_goes_or_changes_or_a_number_changes(tmp_path):
    excerpt(tmp_path / "gone.ipynb", ERROR_GOES)
    excerpt(tmp_path / "other.ipynb", OTHER_ERROR, NUMBER_CHANGES)
    options = ["--nbval", "--nbval-current-env", "--nbval-sanitize-with", NOTEBOOKS / "nbval.cfg", "-v"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *options], cwd=tmp_path, capture_output=True, text=True
    )
    results = re.findall(r"::Cell \d (PASSED|FAILED)", run.stdout)
    assert results == ["PASSED", "FAILED", "PASSED", "PASSED", "FAILED", "FAILED"], run.stdout


def test_the_check_for_other_releases_minds_errors_and_not_numbers(tmp_path, tools):
    (found,) = tools("still_true").differences(excerpt(tmp_path / "a.ipynb", OTHER_ERROR, NUMBER_CHANGES))
    assert "stored: ([('RuntimeError', ['graph freed'])]" in found
    assert "now:    ([('RuntimeError', ['modified in place'])]" in found


def test_a_second_refresh_changes_nothing(tmp_path, tools):
    path = excerpt(tmp_path / "a.ipynb")
    tools("refresh").refresh(path)
    first = path.read_text()
    tools("refresh").refresh(path)
    assert path.read_text() == first
    assert "student_loss.backward()" in nbformat.reads(first, 4).cells[1].outputs[0].traceback[1]
    assert sys.prefix not in first
