"""Check lessons on a torch release other than the pinned one.

usage: python tools/still_true.py NOTEBOOK...

Strict nbval would fail there on every reworded message and version number. This asks less: each cell
raises the error that is stored with it and no other, and prints the same verdicts.
"""

import re
import sys

import nbformat
import torch
from refresh import run

from gradclinic.course.check.outcome import ERRORS

VERDICT = re.compile(r"\b(True|False|Passed|Not yet|RAISES \w+|STUCK|DIFFERS?|matches|agree|runs$)\b", re.M)


def claims(cell):
    """What a cell shows, less the detail that may change between releases."""
    errors = [
        (output.ename, [name for name, words in ERRORS.items() if words in output.evalue])
        for output in cell.outputs
        if output.output_type == "error"
    ]
    printed = "".join(output.text for output in cell.outputs if output.get("name") == "stdout")
    # A comparison or a check shows itself as plain text. Pictures, widgets and reports have HTML too.
    shown = [output.data for output in cell.outputs if output.output_type == "execute_result"]
    printed += "".join(data["text/plain"] for data in shown if data.keys() == {"text/plain"})
    # A cell that catches the error and says "this release ..." is meant to differ.
    return errors, VERDICT.findall(re.sub(r"this release .*", "", printed))


def differences(path):
    stored = nbformat.read(path, as_version=4)
    for before, now in zip(stored.cells, run(path, allow_errors=True).cells, strict=True):
        if before.cell_type == "code" and claims(before) != claims(now):
            yield f"{before.source}\n  stored: {claims(before)}\n  now:    {claims(now)}"


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    outdated = 0
    for name in sys.argv[1:]:
        found = list(differences(name))
        outdated += bool(found)
        print(
            f"{'OUT OF DATE' if found else 'true'} on torch {torch.__version__}: {name}", *found, sep="\n\n"
        )
    sys.exit(outdated > 0)
