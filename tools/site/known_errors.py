"""The error messages that the lessons quote or raise, each with the lesson that explains it."""

import re

import nbformat

FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
# "RuntimeError: ", or "rank 0 raised RuntimeError: ". It says nothing about which message follows.
ERROR_NAME = re.compile(r"^(?:rank \d+ raised )?[\w.]*(?:Error|Warning): ", re.M)


def quoted_in(text, min_words):
    """What stands between backticks, unless it is too short to be a message."""
    return [quote for quote in text.split("`")[1::2] if len(quote.split()) >= min_words]


def table_rows(start_here):
    """(phrase, lesson) for each phrase in the table under "Find your error"."""
    text = "\n".join(cell.source for cell in start_here.cells)
    section = text.split("## Find your error")[1].split("\n## ")[0]
    for first_column, lesson in re.findall(r"^\|([^|]*)\|.*\((\w+)\.ipynb[^|]*\|\s*$", section, re.M):
        for phrase in quoted_in(first_column, min_words=2):
            yield phrase, lesson


def messages_in(notebook):
    """The messages that a lesson quotes in its first cell, then those that its cells raised."""
    opening = notebook.cells[0].source
    for language, text in FENCE.findall(opening):
        if language != "python":
            yield from filter(None, ERROR_NAME.split(text))
    yield from quoted_in(FENCE.sub("", opening), min_words=4)
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            # A word or two, such as a KeyError's key, would match searches that have nothing to do with it.
            if output.output_type == "error" and len(output.evalue.split()) > 2:
                yield ERROR_NAME.sub("", output.evalue)


def known_errors(folder):
    """A list of {text, page}. Of two that match a query equally well, the earlier should win."""
    notebooks = {path.stem: nbformat.read(path, as_version=4) for path in sorted(folder.glob("*.ipynb"))}
    table = list(table_rows(notebooks["00_start_here"]))
    lesson_of = {}
    for phrase, lesson in table:
        lesson_of.setdefault(phrase, lesson)
    for lesson, notebook in notebooks.items():
        for message in messages_in(notebook):
            text = " ".join(message.split())
            # Several lessons may raise the same error. The table says whose it is.
            owners = (owner for phrase, owner in table if phrase in text)
            lesson_of.setdefault(text, next(owners, lesson))
    return [{"text": text, "page": f"{folder.name}/{lesson}"} for text, lesson in lesson_of.items()]
