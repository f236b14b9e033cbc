"""The lessons as a learner meets them: in JupyterLab, started by `gradclinic lab`, in Chromium."""

import contextlib
import functools
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.browser

LESSONS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
RUN_SECONDS = 300
SLIDER_IS_AT_ITS_END = """panel => Number(panel.querySelector('.widget-readout').innerText)
    === Number(panel.querySelector('.noUi-handle').ariaValueMax)"""
SETTINGS = {
    # Keep every cell in the page, not only those in view.
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """The address and token of a JupyterLab on loopback, with a copy of the lessons and its own settings."""
    home = tmp_path_factory.mktemp("lab")
    for plugin, values in SETTINGS.items():
        path = home / "JUPYTERLAB_SETTINGS_DIR" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    config = {
        "ServerApp": {"ip": "127.0.0.1", "port": port, "port_retries": 0, "open_browser": False},
        "IdentityProvider": {"token": token},
        "LabApp": {
            "open_browser": False,
            "expose_app_in_browser": True,
            "news_url": None,
            "extension_manager": "readonly",
            "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        },
    }
    (home / "JUPYTER_CONFIG_DIR").mkdir()
    (home / "JUPYTER_CONFIG_DIR" / "jupyter_server_config.json").write_text(json.dumps(config))
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    folders += ["JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR"]
    environment = os.environ | {name: str(home / name) for name in folders}
    command = [sys.executable, "-m", "gradclinic", "lab", str(home / "lessons")]
    with open(home / "log", "w") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while "is running at" not in (home / "log").read_text():
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}", token
    finally:
        server.terminate()
        server.wait(60)


@contextlib.contextmanager
def opened(browser, lab, path, theme="light"):
    """A page that shows one notebook, whose kernel is shut down afterwards."""
    address, token = lab
    context = browser.new_context(viewport={"width": 1366, "height": 1400}, color_scheme=theme)
    context.set_default_timeout(60_000)
    page = context.new_page()
    try:
        page.goto(f"{address}{path}?token={token}{'&reset' if 'tree' in path else ''}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        yield page
    finally:
        page.goto("about:blank")
        headers = {"Authorization": f"token {token}"}
        for session in context.request.get(f"{address}/api/sessions", headers=headers).json():
            context.request.delete(f"{address}/api/sessions/{session['id']}", headers=headers)
        context.close()


def run_all(page):
    page.evaluate("""() => void (async () => {
        await jupyterapp.commands.execute('notebook:clear-all-cell-outputs');
        // This returns at the first error, even an announced one that the kernel goes on from.
        await jupyterapp.commands.execute('notebook:run-all-cells');
        await jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({code: ''}).done;
        window.ran = true;
    })()""")
    page.wait_for_function("window.ran", timeout=RUN_SECONDS * 1000, polling=250)


def cells_of(page):
    return page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells")


def calls(cells, *names):
    """How many code cells end up showing one of these."""
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return sum(any(name in source for name in names) for source in code)


def expect_change(page, screen, action):
    before = screen.inner_html()
    action()
    page.wait_for_function("([e, old]) => e.innerHTML !== old", arg=[screen.element_handle(), before])


def flaws(page):
    """Images that did not load or have no alt text, and any picture or table cell that is cut off."""
    return page.evaluate("""async () => {
        const all = selector => [...document.querySelectorAll('.jp-OutputArea-output ' + selector)];
        await Promise.allSettled(all('img').map(image => image.decode()));
        const clipped = element => element.scrollWidth > element.clientWidth + 1;
        return [
            ...all('img').filter(i => !i.naturalWidth || !i.alt || clipped(i.parentElement)).map(i => i.alt),
            ...all('td div').filter(clipped).map(div => div.textContent),
        ];
    }""")


def test_the_lab_opens_at_the_first_lesson(browser, lab):
    with opened(browser, lab, "/") as page:
        assert page.evaluate("jupyterapp.shell.currentWidget.context.path") == "00_start_here.ipynb"


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)
def test_an_untrusted_lesson_shows_its_stored_pictures(browser, lab, lesson, screenshot):
    from playwright.sync_api import expect

    with opened(browser, lab, f"/lab/tree/{lesson.name}", "dark") as page:
        stored = [cell for cell in cells_of(page) if cell.get("outputs")]
        assert not any(cell["metadata"].get("trusted") for cell in stored)
        pages = ["".join(o.get("data", {}).get("text/html", "")) for c in stored for o in c["outputs"]]
        outputs = page.locator(".jp-OutputArea-output[data-mime-type='text/html']")
        expect(outputs).to_have_count(sum(map(bool, pages)), timeout=60_000)
        assert outputs.locator("img[src^='data:']").count() == "".join(pages).count("<img ")
        assert flaws(page) == []
        assert outputs.filter(has_text="Run the cell to").count() == calls(stored, "widgets.")
        for number, output in enumerate(outputs.all()):
            screenshot(output, f"{lesson.stem}-stored-{number}")


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)
def test_run_all_gets_through_and_every_widget_responds(browser, lab, lesson, screenshot):
    with opened(browser, lab, f"/lab/tree/{lesson.name}") as page:
        run_all(page)
        cells = [cell for cell in cells_of(page) if cell["cell_type"] == "code"]
        for cell in cells:
            errors = [output for output in cell["outputs"] if output["output_type"] == "error"]
            assert cell["execution_count"], f"Run All stopped before:\n{cell['source']}"
            announced = "raises-exception" in cell["metadata"].get("tags", [])
            assert bool(errors) == announced, f"{cell['source']}\n{errors}"

        panels = page.locator(".jp-OutputArea-output > .widget-vbox")
        assert calls(cells, "widgets.") == sum(
            "application/vnd.jupyter.widget-view+json" in o.get("data", {})
            for c in cells
            for o in c["outputs"]
        )
        for number in range(calls(cells, "widgets.")):
            panel = panels.nth(number)
            screen = panel.locator(".widget-html-content")
            screen.wait_for()
            screenshot(panel, f"{lesson.stem}-widget-{number}")
            for index, button in enumerate(panel.locator(".widget-toggle-buttons button").all()[1:]):
                expect_change(page, screen, button.click)
                page.wait_for_function(SLIDER_IS_AT_ITS_END, arg=panel.element_handle())
                screenshot(panel, f"{lesson.stem}-widget-{number}-variant-{index + 1}")
            boxes = panel.get_by_role("checkbox").all()
            for box in boxes:
                expect_change(page, screen, box.click)
            if not boxes:
                expect_change(page, screen, panel.get_by_role("button", name="Start", exact=True).click)
                expect_change(page, screen, panel.get_by_role("button", name="Next", exact=True).click)
                handle, end = panel.locator(".noUi-handle"), panel.locator(".widget-readout")
                expect_change(page, screen, functools.partial(handle.drag_to, end))
            screenshot(panel, f"{lesson.stem}-widget-{number}-moved")
        assert flaws(page) == []
