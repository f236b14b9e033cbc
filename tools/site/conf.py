"""Sphinx settings for `make site`, which puts the README, docs and lessons into one source folder."""

project = html_title = "Autograd Clinic"
copyright = "2026 The Autograd Clinic developers"
extensions = ["myst_nb"]
html_theme = "furo"
html_static_path = ["static"]
html_js_files = ["pasted-errors.js"]
html_css_files = ["site.css"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # the stored outputs are the tested ones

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


def setup(app):
    app.connect("source-read", add_contents)
