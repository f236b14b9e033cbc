"""A report as text for a terminal and as HTML for a notebook. Nothing is decided here."""

from __future__ import annotations

from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from gradclinic.explain.sites import is_cell

if TYPE_CHECKING:
    from gradclinic.explain.report import Finding, Report, Span

CLEAN = "explain: nothing raised, and no silent fault was seen."

_SOURCE_WIDTH = 64

# Inline styles survive in an untrusted notebook; translucent colours suit light and dark themes alike.
_BOX = "border-left:4px solid #d9822b;padding:4px 12px;margin:6px 0;line-height:1.5"
_TABLE = "margin:6px 0;table-layout:auto;font-size:inherit;color:inherit"
_CELL_STYLE = "text-align:left;vertical-align:top;padding:3px 10px"
_CODE = "font-family:monospace;background:none;color:inherit;padding:0;white-space:pre-wrap"


def text(report: Report) -> str:
    blocks = [_finding_text(finding, report.cell) for finding in report.findings] or [CLEAN]
    return "\n\n".join(blocks + [f"Note: {note}" for note in report.notes])


def html(report: Report) -> str:
    blocks = [_finding_html(finding, report.cell) for finding in report.findings] or [f"<p>{CLEAN}</p>"]
    return "\n".join(blocks + [f"<p>Note: {_prose(note)}</p>" for note in report.notes])


def _place(span: Span, cell: str | None) -> str:
    if span.file == cell:
        return f"this cell, line {span.line}"
    if is_cell(span.file):
        return f"{'another cell' if span.function == '<module>' else span.function + '()'}, line {span.line}"
    path = Path(span.file)
    try:
        path = path.relative_to(Path.cwd()) if path.is_absolute() else path
    except (ValueError, OSError):  # it lies elsewhere, or the working folder is gone
        path = Path(*path.parts[-2:])
    return f"{path}:{span.line}"


def _rows(finding: Finding, cell: str | None) -> list[tuple[str, str, Span]]:
    """Each span with its place and source, which a remark on the line above does not repeat."""
    rows: list[tuple[str, str, Span]] = []
    for span in finding.spans:
        repeated = (
            span.role != "cause" and rows and (rows[-1][2].file, rows[-1][2].line) == (span.file, span.line)
        )
        rows.append(("", "", span) if repeated else (_place(span, cell), span.source, span))
    return rows


def _finding_text(finding: Finding, cell: str | None) -> str:
    rows = _rows(finding, cell)
    left = max((len(place) for place, _, _ in rows), default=0)
    width = max((len(source) for _, source, _ in rows if len(source) <= _SOURCE_WIDTH), default=0)
    lines = [f"{finding.kind}: {finding.message}", ""]
    for place, source, span in rows:
        row = f"{'>' if span.role == 'cause' else ' '} {place:{left}}   {source:{width}}"
        if len(source) > width:
            lines.append(row)
            row = " " * (left + 5 + width)
        lines.append(f"{row}   {span.label}")
    lines += [""] * bool(rows) + [f"Fix: {finding.fix}"]
    return "\n".join(lines + [f"Lesson: {finding.lesson}"] * bool(finding.lesson))


def _finding_html(finding: Finding, cell: str | None) -> str:
    rows = []
    for place, source, span in _rows(finding, cell):
        cause = span.role == "cause"
        rows.append(
            f'<tr style="background:{"rgba(217,130,43,0.18)" if cause else "transparent"}">'
            f'<td style="{_CELL_STYLE};white-space:nowrap">{_literal(place)}</td>'
            f'<td style="{_CELL_STYLE}"><code style="{_CODE}">{escape(source)}</code></td>'
            f'<td style="{_CELL_STYLE}">{"<b>cause:</b> " * cause}{_prose(span.label)}</td></tr>'
        )
    table = f'<table style="{_TABLE}">{"".join(rows)}</table>'
    lesson = f"<div><b>Lesson:</b> {escape(finding.lesson)}</div>" if finding.lesson else ""
    return (
        f'<div style="{_BOX}"><div><b>{escape(finding.kind)}:</b> {_prose(finding.message)}</div>'
        f"{table if rows else ''}<div><b>Fix:</b> {_prose(finding.fix)}</div>{lesson}</div>"
    )


def _prose(words: str) -> str:
    """Escaped text, with what stands between backticks set as code."""
    parts = words.split("`")
    return "".join(f"<code>{escape(p)}</code>" if i % 2 else _literal(p) for i, p in enumerate(parts))


def _literal(words: str) -> str:
    """Escaped text in which a notebook will not take two dollar signs for a formula."""
    return escape(words).replace("$", "<span>$</span>")
