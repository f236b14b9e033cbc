"""Reports and pictures in JupyterLab: on a phone, trusted or not, and the link to the lesson."""

import nbclient
import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

pytestmark = pytest.mark.browser

CELLS = [
    "%load_ext gradclinic\nimport gradclinic, torch\nfrom torch import nn",
    """\
%%explain
cell, state_that_is_carried_from_one_batch_of_sequences_to_the_next = nn.RNNCell(2, 2), None
for _ in range(2):
    state_that_is_carried_from_one_batch_of_sequences_to_the_next = cell(
        torch.ones(1, 2), state_that_is_carried_from_one_batch_of_sequences_to_the_next
    )
    loss = state_that_is_carried_from_one_batch_of_sequences_to_the_next.sum()
    loss.backward()""",
    "gradclinic.draw(loss, cell)",
]
REPORT = ".jp-RenderedHTML:has-text('graph_freed:')"
# Whether anything in the output, text included, sticks out of it or has to be scrolled to.
STICKS_OUT = (
    "output => [output, ...output.querySelectorAll('div')].some(e => e.scrollWidth > e.clientWidth + 1)"
)


@pytest.fixture(scope="module")
def lab(serve, tmp_path_factory):
    """JupyterLab on a folder that has the lessons in `course`, and a notebook in each of three places."""
    home = tmp_path_factory.mktemp("narrow")
    for path in ("work/course/02_graph_freed", "work/course/beside", "work/above", "work/elsewhere/apart"):
        notebook = new_notebook(cells=[new_code_cell(source) for source in CELLS])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        if path.endswith("beside"):  # its outputs are stored, and JupyterLab does not trust them
            resources = {"metadata": {"path": (home / path).parent}}
            nbclient.NotebookClient(notebook, allow_errors=True, resources=resources).execute()
        nbformat.write(notebook, home / f"{path}.ipynb")
    with serve(home, "jupyterlab", "--allow-root", home / "work") as running:
        yield running


@pytest.mark.parametrize("trusted", [False, True])
def test_on_a_phone_a_report_wraps_and_a_picture_scrolls(lab, opened, run_cell, screenshot, trusted):
    with opened(lab, "/lab/tree/course/beside.ipynb") as page:
        for index in range(len(CELLS) * trusted):
            run_cell(page, index)
        assert page.evaluate("jupyterapp.shell.currentWidget.model.cells.get(1).trusted") == trusted
        report, image = page.locator(REPORT), page.get_by_alt_text("Autograd graph")
        screenshot(report, f"report-wide-{trusted}")
        page.evaluate("jupyterapp.shell.collapseLeft()")
        page.set_viewport_size({"width": 390, "height": 2600})
        page.wait_for_function("jupyterapp.shell.currentWidget.node.clientWidth <= 390")
        screenshot(page, f"phone-{trusted}")

        assert not report.evaluate(STICKS_OUT)
        assert report.locator("code", has_text="= cell(").bounding_box()["width"] > 150
        assert image.evaluate("image => image.width / image.naturalWidth") > 0.79
        assert (
            image.evaluate("image => (image.parentNode.scrollLeft = 9999, image.parentNode.scrollLeft)") > 0
        )
        box = image.bounding_box()
        assert box["x"] + box["width"] <= 390


@pytest.mark.parametrize(
    ("path", "run"), [("course/beside", False), ("course/beside", True), ("above", True)]
)
def test_the_link_opens_the_lesson(lab, opened, run_cell, path, run):
    with opened(lab, f"/lab/tree/{path}.ipynb") as page:
        for index in range(2 * run):
            run_cell(page, index)
        page.locator(REPORT).get_by_role("link", name="02_graph_freed").click()
        page.wait_for_function(
            "jupyterapp.shell.currentWidget.context.path === 'course/02_graph_freed.ipynb'"
        )


def test_away_from_the_lessons_a_report_says_how_to_get_them(lab, opened, run_cell):
    with opened(lab, "/lab/tree/elsewhere/apart.ipynb") as page:
        for index in range(2):
            run_cell(page, index)
        assert "gradclinic lab" in page.locator(REPORT).inner_text()
        assert page.locator(REPORT).get_by_role("link").count() == 0
