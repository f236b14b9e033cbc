"""Find the user's line behind what is running now, or behind an exception."""

import functools
import os
import re
import sys
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import NamedTuple

from gradclinic._frames import OWN_FOLDER, is_users

LAUNCHER = os.path.join(OWN_FOLDER, "script.py")
_CELL = re.compile(r"<ipython-input-.*>|<.*cell.*>|.*[/\\]ipykernel_\d+[/\\]\d+\.py")


class Site(NamedTuple):
    """A line of the user's, with the user's line that called its function."""

    file: str
    line: int
    function: str
    caller: "Site | None" = None

    @property
    def place(self) -> tuple[str, int]:
        return self.file, self.line

    @property
    def in_forward(self) -> bool:
        return self.function.endswith(".forward")


def user_frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The user's frames from this one outwards, as far as whatever of ours launched them."""
    frame = frame or sys._getframe(1)
    while frame is not None and frame.f_code.co_filename != LAUNCHER:
        if is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def here(frame: FrameType | None = None) -> Site | None:
    """The innermost line of the user's that is running now."""
    frames = user_frames(frame or sys._getframe(1))
    inner = next(frames, None)
    if inner is None:
        return None
    name = inner.f_code.co_name
    # What runs a module or a cell is no part of the story. And layers call layers: the caller worth naming
    # is the line that called the model.
    for outer in () if name == "<module>" else frames:
        if not name == outer.f_code.co_name == "forward":
            return site_of(inner, caller=site_of(outer))
    return site_of(inner)


def site_of(frame: FrameType, line: int | None = None, caller: Site | None = None) -> Site:
    code = frame.f_code
    return _site(code.co_filename, line or frame.f_lineno or code.co_firstlineno, code.co_qualname, caller)


@functools.lru_cache(maxsize=4096)
def _site(file: str, line: int, qualified_name: str, caller: Site | None) -> Site:
    # A lambda or a comprehension goes by the function around it.
    named = [part for part in qualified_name.split(".<locals>.") if not part.endswith(">")]
    elsewhere = caller if caller and caller.place != (file, line) else None
    return Site(file, line, named[-1] if named else "<module>", elsewhere)


def raised_at(traceback: TracebackType | None) -> Site | None:
    """The last line of the user's in a traceback."""
    found = None
    while traceback is not None:
        if is_users(traceback.tb_frame.f_code.co_filename):
            found = site_of(traceback.tb_frame, traceback.tb_lineno)
        traceback = traceback.tb_next
    return found


def without_own_frames(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback as it would be without the recorder, whose detours would only be noise in it."""
    from torch.overrides import handle_torch_function

    kept: list[TracebackType] = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if code is handle_torch_function.__code__:
            del kept[-1:]  # the function that turned to the mode, and is called again by it
        elif os.path.dirname(code.co_filename) != os.path.dirname(__file__):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry, following in zip(kept, [*kept[1:], None], strict=False):
        entry.tb_next = following
    return kept[0] if kept else None


def is_cell(file: str) -> bool:
    """Whether IPython made this file name up. Such names differ from run to run, so they are never shown."""
    return _CELL.fullmatch(file) is not None


def cell_of(frame: FrameType) -> str | None:
    """The notebook cell that is running, if one is."""
    files = [f.f_code.co_filename for f in user_frames(frame) if f.f_code.co_name == "<module>"]
    return files[0] if files and is_cell(files[0]) else None
