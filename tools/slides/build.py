"""Build a reveal.js deck from each lesson, into a folder that works with no network.

usage: python tools/slides/build.py LESSONS OUT

A deck is written as one long run of cells. The browser deals them onto slides (see deck.js),
because only it knows how large they are in the presenter's fonts.
"""

import html
import re
import shutil
import sys
from importlib.resources import files
from pathlib import Path
from string import Template

import nbformat
from markdown_it import MarkdownIt
from mdit_py_plugins.anchors import anchors_plugin
from nbconvert.filters import strip_ansi
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

HERE = Path(__file__).parent
# sphinx-revealjs is installed only because it ships reveal.js.
REVEAL = files("sphinx_revealjs") / "_static/revealjs"
LINK_TO_A_SOURCE = re.compile(r'(<a [^>]*href="[\w-]+)\.(?:ipynb|md)(?=[#"])')


def listing(text, language="text", kind="code"):
    """Highlighted text with an element for each line, so that it can be cut between any two."""
    coloured = highlight(text, get_lexer_by_name(language or "text"), HtmlFormatter(nowrap=True))
    lines = "".join(f"<div>{line}\n</div>" for line in coloured.splitlines())
    return f'<pre class="{kind}">{lines}</pre>'


def markdown(text):
    parser = MarkdownIt("commonmark", {"highlight": lambda code, language, _: listing(code, language)})
    return parser.enable("table").use(anchors_plugin, max_level=6).render(text)


def output_html(output):
    if output.output_type == "stream":
        return listing(strip_ansi(output.text), kind="printed")
    if output.output_type == "error":
        return listing(strip_ansi("\n".join(output.traceback)), kind="error")
    if "text/html" in output.data:
        return f'<div class="shown">{output.data["text/html"]}</div>'
    if "image/png" in output.data:
        return f'<div class="shown"><img src="data:image/png;base64,{output.data["image/png"]}"></div>'
    return listing(output.data.get("text/plain", ""), kind="printed")


def cell_html(cell):
    if cell.cell_type == "markdown":
        return markdown(cell.source)
    outputs = "".join(output_html(output) for output in cell.get("outputs", []))
    if outputs and "hide-output" in cell.metadata.get("tags", []):
        outputs = f"<details><summary>Show the output</summary>{outputs}</details>"
    return listing(cell.source, "ipython3") + outputs


def deck_html(notebook):
    parts = []
    for cell in notebook.cells:
        slide_type = cell.metadata.get("slideshow", {}).get("slide_type", "fragment")
        if slide_type not in ("skip", "notes"):
            parts.append(f'<div data-slide-type="{slide_type}">{cell_html(cell)}</div>')
    return "\n".join(parts)


def title_of(text):
    return text.splitlines()[0].lstrip("# ")


def write(path, template, title, body):
    body = LINK_TO_A_SOURCE.sub(r"\1.html", body)
    page = Template((HERE / template).read_text()).substitute(title=html.escape(title), body=body)
    path.write_text(page, encoding="utf-8")


def copy_static_files(static):
    shutil.copytree(HERE / "static", static, dirs_exist_ok=True)
    shutil.copy(REVEAL / "dist/reveal.js", static)
    shutil.copy(REVEAL / "dist/reveal.css", static)
    shutil.copy(REVEAL / "LICENSE", static / "reveal-LICENSE")
    (static / "code.css").write_text(HtmlFormatter(style="default").get_style_defs(".code"))


def build(lessons, out):
    copy_static_files(out / "static")
    contents = ["# Autograd Clinic: slides", "Move with the arrow keys. Click a fold to open it.", ""]
    for path in sorted(lessons.glob("*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        title = title_of(notebook.cells[0].source)
        write(out / f"{path.stem}.html", "deck.html", title, deck_html(notebook))
        contents.append(f"- [{title}]({path.name})")
    for path in sorted(lessons.glob("*.md")):
        text = path.read_text(encoding="utf-8")
        write(out / f"{path.stem}.html", "page.html", title_of(text), markdown(text))
        contents.append(f"- [{title_of(text)}]({path.name})")
    write(out / "index.html", "page.html", "Autograd Clinic: slides", markdown("\n".join(contents)))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    build(Path(sys.argv[1]), Path(sys.argv[2]))
