"""Run the manual's cell for Colab and Kaggle in this environment, and then use the kit in the same kernel.

usage: python tools/install_in_a_cell.py PACKAGE_URL
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
from refresh import run

ROOT = Path(__file__).parents[1]


def installed():
    command = [sys.executable, "-m", "pip", "list", "--format=freeze"]
    return set(subprocess.check_output(command, text=True).split())


def main(url):
    cell = re.search(r"^%pip install.*", (ROOT / "docs/install.md").read_text(), re.M)[0]
    notebook = nbformat.read(ROOT / "notebooks/00_start_here.ipynb", as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(re.sub(r"git\+\S+", url, cell)))
    before = installed()
    with tempfile.TemporaryDirectory() as folder:
        nbformat.write(notebook, Path(folder, "lesson.ipynb"))
        run(Path(folder, "lesson.ipynb"))
    after = installed()
    print("added:", *sorted(after - before))
    if before - after:
        sys.exit(f"the cell replaced {', '.join(sorted(before - after))}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
