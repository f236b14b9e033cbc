"""Sphinx settings for `make site`, which puts the README, docs and lessons into one source folder."""

import json
import re
from pathlib import Path

project = html_title = "Autograd Clinic"
copyright = "2026 The Autograd Clinic developers"
extensions = ["myst_nb"]
html_theme = "furo"
html_static_path = ["static"]
html_js_files = ["pasted-errors.js"]
html_css_files = ["site.css"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # the stored outputs are the tested ones
nb_render_error_lexer = "myst-ansi"

CONTENTS = """
```{toctree}
:hidden:
:glob:
:caption: Lessons
notebooks/*
```

```{toctree}
:hidden:
:glob:
:caption: Manual
docs/*
```
"""


def add_contents(app, page, source):
    if page == "index":
        source[0] += CONTENTS


def lesson_of_each_error(source_folder):
    """{error text: page}, from the table in the first lesson."""
    text = (Path(source_folder) / "notebooks/00_start_here.ipynb").read_text()
    rows = re.findall(r'"\| (`.*?) \|.*\((\w+)\.ipynb\) \|', text)
    quoted = ((code, page) for errors, page in rows for code in errors.split("`")[1::2])
    return {code: f"notebooks/{page}" for code, page in quoted if " " in code}


def setup(app):
    app.add_js_file(None, body=f"const LESSON_OF = {json.dumps(lesson_of_each_error(app.srcdir))};")
    app.connect("source-read", add_contents)
