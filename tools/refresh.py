"""Run lessons and store their outputs with nothing of this machine in them.

usage: python tools/refresh.py NOTEBOOK...
"""

import re
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

METADATA = {
    "kernelspec": {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"},
    "language_info": {"name": "python", "pygments_lexer": "python"},  # ipython3 leaves %%ddp cells grey
}
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# In IPython's Plain mode a frame is one entry. A frame of the learner's begins with "Cell", not "File".
# A cell magic adds one more, which repeats the whole cell.
LIBRARY_FRAME = re.compile(r"\s*File |.*\n\s*get_ipython\(\)")
# gloo begins its messages with the folder in which torch was built.
BUILD_FOLDER = re.compile(r"(?<=\[)/[^\s\]]*/(?=\w+\.cc:\d+\])")


def clean(output):
    if output.output_type == "error":
        output.evalue = BUILD_FOLDER.sub("", output.evalue)
        entries = (BUILD_FOLDER.sub("", COLOUR.sub("", entry)).rstrip() for entry in output.traceback)
        output.traceback = [entry for entry in entries if not LIBRARY_FRAME.match(entry)]
    # With no kernel behind it a widget is dead; its static picture stays.
    output.get("data", {}).pop(WIDGET_VIEW, None)
    return output


def run(path, allow_errors=False):
    """The notebook at `path` after a run. By default only cells tagged `raises-exception` may raise."""
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(
        notebook,
        timeout=300,
        allow_errors=allow_errors,
        record_timing=False,
        store_widget_state=False,
        coalesce_streams=True,
        extra_arguments=[
            "--InteractiveShell.xmode=Plain",
            "--HistoryManager.enabled=False",
            "--log-level=ERROR",
        ],
        resources={"metadata": {"path": Path(path).parent}},
    ).execute()
    return notebook


def refresh(path):
    notebook = run(path)
    notebook.metadata = nbformat.from_dict(METADATA)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [clean(output) for output in cell.outputs]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for name in sys.argv[1:]:
        print(name, flush=True)
        refresh(name)
