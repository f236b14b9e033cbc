"""Tell the user's lines from the libraries', and name them in the same way on every run."""

import linecache
import os
import site
import sysconfig
import traceback
from typing import NamedTuple

CELL_FILE = "<%%ddp cell>"

_LIBRARIES = (
    "<frozen ",
    "<string>",
    *(
        os.path.join(folder, "")
        for folder in (
            os.path.dirname(os.path.dirname(__file__)),
            sysconfig.get_path("stdlib"),
            site.getusersitepackages(),
        )
    ),
)


class Frame(NamedTuple):
    """One level of a stack."""

    file: str
    line: int
    function: str


def is_users(file: str) -> bool:
    """Whether the user wrote this file, as opposed to Python, an installed package or gradclinic."""
    return not (file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file)


def is_cell(file: str) -> bool:
    """Whether the source lives only in `linecache`, where IPython keeps cells with no modification time."""
    entry = linecache.cache.get(file, ())
    return len(entry) == 4 and entry[1] is None


def remember_source(file: str, lines: list[str]) -> None:
    """Make a cell's source available to tracebacks, warnings and `inspect`."""
    linecache.cache[file] = (sum(map(len, lines)), None, lines, file)


def quote(frame: Frame) -> str:
    """A line's place and text, with no temporary path or execution count."""
    if frame.file == CELL_FILE:
        place = f"line {frame.line}"
    elif is_cell(frame.file):
        named = frame.function.isidentifier()
        place = f"line {frame.line} of " + (f"the cell that defines {frame.function}" if named else "a cell")
    else:
        place = f"{os.path.basename(frame.file)}, line {frame.line}"
    source = linecache.getline(frame.file, frame.line).strip()
    return f"{place}: {source}" if source else place


def stack_of(error: BaseException) -> tuple[Frame, ...]:
    """Where an exception was raised, outermost frame first."""
    levels = traceback.walk_tb(error.__traceback__)
    return tuple(Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in levels)


def short_traceback(error: BaseException) -> str:
    """Python's own traceback, chained exceptions included, with only the user's frames."""
    summary = traceback.TracebackException.from_exception(error)
    pending = [summary]
    while pending:
        link = pending.pop()
        link.stack[:] = [frame for frame in link.stack if is_users(frame.filename)]
        for frame in link.stack:
            if frame.filename != CELL_FILE and is_cell(frame.filename):
                frame.filename = "<cell>"
        pending += filter(None, [link.__cause__, link.__context__, *(link.exceptions or ())])
    return "".join(summary.format()).rstrip()
