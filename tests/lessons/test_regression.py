"""The lessons are regression tests: show that they can fail, and that storing outputs is repeatable."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"

SET_UP = """\
import torch
from gradclinic import draw"""
STORY = """\
hidden = torch.ones(3, requires_grad=True).clone()
loss = hidden.sin().sum()
loss.backward()
loss.backward()  # again"""
NUMBER = "print(len(hidden), 'values')"
PICTURE = "draw(torch.ones(2, requires_grad=True).exp().sum())"

ERROR_GOES = (1, "loss.backward()  # again", "")
OTHER_ERROR = (1, "loss.backward()\n", "hidden.add_(1)\n")
NUMBER_CHANGES = (2, "len(hidden)", "len(hidden[1:])")
GRAPH_CHANGES = (3, "exp()", "cos()")


@pytest.fixture(scope="module")
def stored(tmp_path_factory, tools):
    """A small lesson, with its outputs stored as `make refresh` stores them."""
    cells = [new_code_cell(source) for source in (SET_UP, STORY, NUMBER, PICTURE)]
    cells[1].metadata.tags = ["raises-exception"]
    path = tmp_path_factory.mktemp("stored") / "lesson.ipynb"
    nbformat.write(new_notebook(cells=cells), path)
    tools("refresh").refresh(path)
    return path


def edited(stored, path, *edits):
    """Write a copy of the lesson that has its outputs, and `edits` made to its code."""
    notebook = nbformat.read(stored, as_version=4)
    for index, old, new in edits:
        assert old in notebook.cells[index].source
        notebook.cells[index].source = notebook.cells[index].source.replace(old, new)
    nbformat.write(notebook, path)
    return path


def nbval(folder, *options, **environment):
    """Run nbval in a folder that is set up like notebooks/. Returns the cells that failed, and the log."""
    for name in ("conftest.py", "nbval.cfg"):
        shutil.copy(NOTEBOOKS / name, folder)
    command = [sys.executable, "-m", "pytest", "--nbval", *options]
    run = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    return re.findall(r"FAILED (\w+)\.ipynb::Cell (\d)", run.stdout), run.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="swaps the fonts through fontconfig")
def test_plain_nbval_passes_on_a_machine_with_other_fonts(stored, tmp_path):
    shutil.copy(stored, tmp_path)
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSansMono.ttf"), tmp_path)
    fonts = tmp_path / "fonts.conf"
    fonts.write_text(f"<fontconfig><dir>{tmp_path}</dir><cachedir>{tmp_path}/cache</cachedir></fontconfig>")

    failed, log = nbval(tmp_path, "--noconftest", FONTCONFIG_FILE=str(fonts))
    assert failed == [("lesson", "3")], f"the fonts made no difference to the picture:\n{log}"
    _, log = nbval(tmp_path, FONTCONFIG_FILE=str(fonts))
    assert " 4 passed" in log


def test_plain_nbval_fails_when_an_error_a_number_or_a_graph_changes(stored, tmp_path):
    edited(stored, tmp_path / "gone.ipynb", ERROR_GOES)
    edited(stored, tmp_path / "other.ipynb", OTHER_ERROR, NUMBER_CHANGES, GRAPH_CHANGES)
    failed, log = nbval(tmp_path)
    assert failed == [("gone", "1"), ("other", "1"), ("other", "2"), ("other", "3")], log
    assert "4 failed, 4 passed" in log


def test_the_check_for_other_releases_minds_errors_and_not_numbers(stored, tmp_path, tools):
    lesson = edited(stored, tmp_path / "a.ipynb", OTHER_ERROR, NUMBER_CHANGES)
    (found,) = tools("still_true").differences(lesson)
    assert "stored: ([('RuntimeError', ['graph freed'])]" in found
    assert "now:    ([('RuntimeError', ['modified in place'])]" in found


def test_a_second_refresh_changes_nothing(stored, tmp_path, tools):
    again = shutil.copy(stored, tmp_path)
    tools("refresh").refresh(again)
    first = stored.read_text()
    assert Path(again).read_text() == first
    assert "loss.backward()  # again" in nbformat.reads(first, 4).cells[1].outputs[0].traceback[1]
    assert sys.prefix not in first
