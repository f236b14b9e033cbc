"""Each row of a teaching plan works in a fresh kernel, with no cell that the plan leaves out."""

import re
from pathlib import Path

import nbformat
import pytest

pytestmark = [pytest.mark.walk, pytest.mark.pinned]

ROOT = Path(__file__).parents[2]
ROWS = re.findall(r"^\| \d+ \| (\d+) \| (.*?) \|(.*?)\|$", (ROOT / "docs/teaching.md").read_text(), re.M)
# A whole lesson from the top is what nbval runs.
PARTS = list(dict.fromkeys(row for row in ROWS if row[1] != "all"))


def outline(path):
    """A lesson as a list of its headings, each a (level, title), and its code cells."""
    for cell in nbformat.read(path, as_version=4).cells:
        if cell.cell_type == "code":
            yield cell
        else:
            yield from ((len(marks), title) for marks, title in re.findall(r"^(##+) (.*)", cell.source, re.M))


def section(items, title):
    """Where the first section whose heading begins with `title` starts and ends."""
    headings = [(index, *item) for index, item in enumerate(items) if isinstance(item, tuple)]
    start, level = next((index, level) for index, level, text in headings if text.startswith(title))
    return start, next(
        (index for index, other, _ in headings if index > start and other <= level), len(items)
    )


def cells_of_row(lesson, sections, exercises):
    (path,) = (ROOT / "notebooks").glob(f"{int(lesson):02}_*.ipynb")
    items = list(outline(path))
    chosen = [next(item for item in items if not isinstance(item, tuple))]
    for stretch in [*sections.split(", "), *(f"Exercise {n} " for n in re.findall(r"[\d.]+", exercises))]:
        first, _, last = stretch.partition(" to ")
        chosen += items[section(items, first)[0] : section(items, last or first)[1]]
    return [item for item in chosen if not isinstance(item, tuple)]


@pytest.mark.parametrize("row", PARTS, ids=lambda row: f"{row[0]}: {row[1]}")
def test_a_row_of_a_plan_runs_by_itself(fresh_kernel, row):
    cells = cells_of_row(*row)
    assert len(cells) > 2
    with fresh_kernel() as learner:
        for cell in cells:
            assert learner.sees(cell.source) == learner.text(cell.outputs), cell.source


def test_the_plans_were_found_and_their_minutes_add_up():
    plans = (ROOT / "docs/teaching.md").read_text().split("\n## ")
    timed = [plan for plan in plans if "| Minutes |" in plan]
    assert len(timed) > 1 and len(PARTS) > len(timed)
    for plan in timed:
        minutes = map(int, re.findall(r"^\| (\d+) \|", plan, re.M))
        assert f"{sum(minutes)} minutes" in plan.partition("\n")[0]
