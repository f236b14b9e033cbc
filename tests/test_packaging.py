import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PIN = Requirement((ROOT / "constraints.txt").read_text().strip())
PIP_NAMES = {"pytorch-cpu=": "torch==", "matplotlib-base": "matplotlib"}


def as_pip_requirements(path):
    *conda, pip = yaml.safe_load(path.read_text())["dependencies"]
    for conda_name, pip_name in PIP_NAMES.items():
        conda = [entry.replace(conda_name, pip_name) for entry in conda]
    return {*conda, *pip["pip"]}


@pytest.mark.parametrize(
    ("name", "extra"), [("environment.yml", {"nbval>=0.11", "-e ."}), ("binder/environment.yml", set())]
)
def test_the_environment_files_agree_with_pyproject(name, extra):
    unpinned = {entry for entry in PROJECT["dependencies"] if Requirement(entry).name != "torch"}
    assert as_pip_requirements(ROOT / name) == unpinned | extra | {str(PIN), "python=3.12", "pip"}


def test_the_pinned_torch_is_in_the_supported_range():
    (supported,) = [r for r in map(Requirement, PROJECT["dependencies"]) if r.name == "torch"]
    assert next(iter(PIN.specifier)).version in supported.specifier


def test_importing_the_package_loads_nothing_heavy_beyond_torch():
    load = "from gradclinic import *; explain()"
    program = f"import sys, torch; old = set(sys.modules); {load}; print(*set(sys.modules) - old)"
    added = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {name.partition(".")[0] for name in added if name[0] != "_"} - sys.stdlib_module_names == {
        "gradclinic"
    }
