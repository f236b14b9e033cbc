"""Learners copy the lessons' code, and run its cells in any order. These are the rules that allow both."""

import ast
import json
import re
from itertools import dropwhile
from pathlib import Path

import nbformat
import pytest

from gradclinic.course import skipped

LESSONS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
FULL_LESSONS = [path for path in LESSONS if not path.stem.endswith(("start_here", "capstone"))]
every_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)


def sources(path):
    """The code of each cell, and of each printed solution."""
    for cell in nbformat.read(path, as_version=4).cells:
        if cell.cell_type == "code":
            yield cell.source
        else:
            yield from re.findall(r"```python\n(.*?)\n```", cell.source, re.S)


def nodes(source):
    return list(ast.walk(ast.parse(re.sub(r"(?m)^%.*", "", source))))


def is_method_call(node, name):
    return isinstance(node, ast.Call) and getattr(node.func, "attr", None) == name


def is_optimizer(node):
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("SGD", "Adam")


def blemishes(source):
    if len(source.splitlines()) > 32:
        yield "over 32 lines"
    for node in nodes(source):
        if isinstance(node, ast.Lambda):
            yield "a lambda"
        if is_method_call(node, "backward") and not isinstance(node.func.value, ast.Name):
            yield "a loss with no name"
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Tuple):
            yield "two assignments on a line"
        if is_method_call(node, "step") and is_optimizer(node.func.value):
            yield "an optimizer that is thrown away"
        if isinstance(node, ast.For) and any(map(is_optimizer, ast.walk(node))):
            yield "an optimizer built in a loop"


@every_lesson
def test_the_code_is_fit_to_copy(path):
    assert [(found, source) for source in sources(path) for found in blemishes(source)] == []


def test_each_blemish_is_noticed():
    source = "a, b = 1, lambda: 2\n(a + 1).backward()\nfor _ in b:\n    SGD(a).step()" + "\npass" * 30
    assert len(set(blemishes(source))) == 6


@every_lesson
def test_a_name_that_one_cell_takes_from_another_is_defined_in_one_cell_only(path):
    cells = [cell.source for cell in skipped.code_cells(json.loads(path.read_bytes()))]
    for source in sources(path):
        for name in skipped.reads(source) - skipped.defines(source):
            definers = [cell for cell in cells if name in skipped.defines(cell)]
            assert len(definers) <= 1, f"{name} is read by:\n{source}"


@every_lesson
def test_an_exercise_needs_only_the_first_cell_and_those_under_its_own_heading(path):
    cells = skipped.code_cells(json.loads(path.read_bytes()))
    for index, cell in enumerate(cells):
        if cell.heading.startswith("Exercise"):
            first, *others = skipped.needs(cell.source, cells[:index]) or [cells[0]]
            assert first == cells[0]
            assert {other.heading for other in others} <= {cell.heading}


@pytest.mark.parametrize("path", FULL_LESSONS, ids=lambda path: path.stem)
def test_the_right_fix_opens_with_a_whole_loop_and_each_such_loop_is_proved(path):
    cells = nbformat.read(path, as_version=4).cells
    section = dropwhile(lambda cell: not cell.source.startswith("## The right fix"), cells)
    assert "fix" in next(cell for cell in section if cell.cell_type == "code").metadata["tags"]

    proofs = "\n".join(cell.source for cell in cells if "proof" in cell.metadata.get("tags", []))
    for cell in cells:
        if "fix" in cell.metadata.get("tags", []):
            (loop,) = re.findall(r"^def (train\w*)", cell.source, re.M)
            assert re.search(rf'": {loop}\b', proofs), f"no proof runs {loop}"
            whole = r"(SGD|Adam)\(.*\n\s+for .*zero_grad\(\).*loss\.backward\(\).*optimizer\.step\(\)"
            assert re.search(whole, cell.source, re.S)
    for cell in cells:
        if "proof" in cell.metadata.get("tags", []):
            assert "matches the reference" in cell.outputs[0].data["text/plain"].splitlines()[1]
