import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

_NAMES = ("chromium", "chromium-browser", "google-chrome")
RUN_SECONDS = 300
SETTINGS = {
    # Keep every cell in the page, not only those in view.
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},
}


@pytest.fixture(scope="session")
def browser():
    """Headless Chromium: the program that $CHROMIUM names, or one on PATH."""
    from playwright.sync_api import sync_playwright

    wanted = [os.environ["CHROMIUM"]] if os.environ.get("CHROMIUM") else _NAMES
    program = next(filter(None, map(shutil.which, wanted)), None)
    if program is None:
        pytest.fail(f"Found no {' or '.join(wanted)}. Install Chromium, or set CHROMIUM to its path.", False)
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        chromium = playwright.chromium.launch(executable_path=program, args=quiet)
        yield chromium
        chromium.close()


@pytest.fixture
def screenshot():
    """Save a picture of a page or element in the folder that $SCREENSHOTS names, if it is set."""

    def save(target, name):
        if folder := os.environ.get("SCREENSHOTS"):
            target.screenshot(path=Path(folder) / f"{name}.png")

    return save


@pytest.fixture(scope="session")
def serve():
    """`with serve(home, *arguments) as lab`: run `python -m ARGUMENTS`, which starts JupyterLab, on loopback.

    Its settings and its log are in the folder `home`. `lab` is its address and its token.
    """

    @contextlib.contextmanager
    def serve(home, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        token = secrets.token_hex()
        environment = _configure(home, port, token)
        with open(home / "log", "w") as log:
            command = [sys.executable, "-m", *arguments]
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

    return serve


def _configure(home, port, token):
    """Write Jupyter's settings under `home`, and return an environment in which it reads only those."""
    for plugin, values in SETTINGS.items():
        path = home / "JUPYTERLAB_SETTINGS_DIR" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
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
    (home / "JUPYTER_CONFIG_DIR").mkdir(exist_ok=True)
    (home / "JUPYTER_CONFIG_DIR" / "jupyter_server_config.json").write_text(json.dumps(config))
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    folders += ["JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR"]
    environment = os.environ | {name: str(home / name) for name in folders}
    environment.pop("PYTHONSTARTUP", None)
    return environment


@pytest.fixture(scope="module")
def lab(serve, tmp_path_factory):
    """The address and token of a JupyterLab that `gradclinic lab` started on a copy of the lessons."""
    home = tmp_path_factory.mktemp("lab")
    with serve(home, "gradclinic", "lab", home / "lessons") as running:
        yield running


@pytest.fixture(scope="session")
def opened(browser):
    """`with opened(lab, path) as page`: a page with one notebook, whose kernel is shut down afterwards."""

    @contextlib.contextmanager
    def opened(lab, path, theme="light"):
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

    return opened


@pytest.fixture(scope="session")
def run_all():
    """`run_all(page)`: clear the notebook's outputs, Run All, and wait for the kernel to finish."""

    def run_all(page):
        page.evaluate("""() => void (async () => {
            window.ran = false;
            await jupyterapp.commands.execute('notebook:clear-all-cell-outputs');
            // This returns at the first error, even an announced one that the kernel goes on from.
            await jupyterapp.commands.execute('notebook:run-all-cells');
            const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
            await kernel.requestExecute({code: ''}).done;
            window.ran = true;
        })()""")
        page.wait_for_function("window.ran", timeout=RUN_SECONDS * 1000, polling=250)

    return run_all


@pytest.fixture(scope="session")
def run_cell():
    """`run_cell(page, index)`: run the notebook's cell at that index, and return it with its outputs."""

    def run_cell(page, index):
        return page.evaluate(
            """async index => {
                const panel = jupyterapp.shell.currentWidget;
                panel.content.activeCellIndex = index;
                await jupyterapp.commands.execute('notebook:run-cell');
                return panel.model.cells.get(index).toJSON();
            }""",
            index,
        )

    return run_cell


@pytest.fixture(scope="session")
def cells_of():
    """`cells_of(page)`: the notebook's cells as the page holds them now."""
    return lambda page: page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells")
