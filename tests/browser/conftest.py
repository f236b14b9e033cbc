import os
import shutil
from pathlib import Path

import pytest

_NAMES = ("chromium", "chromium-browser", "google-chrome")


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
