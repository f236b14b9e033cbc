"""Fixtures for the tests that read or run notebooks."""

import importlib.util
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def tools():
    """Import a script from tools/ by name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "tools")
        yield importlib.import_module
