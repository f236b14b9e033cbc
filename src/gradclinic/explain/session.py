"""One `explain` block: record, ask the rules, and fill the report."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

from gradclinic._frames import claim, is_cell_name
from gradclinic.explain.findings import UNKNOWN, Error, Finding, message_of
from gradclinic.explain.panel import Panel
from gradclinic.explain.record import detours, sites
from gradclinic.explain.record.recorder import Recorder
from gradclinic.explain.report import Report
from gradclinic.explain.wording import cannot_tell


class Session:
    """What `explain()` returns. Blocks that overlap share the recorder, and each has its own rules."""

    def __init__(self, send: Callable[[Any], None] | None = None, add_note: bool = True) -> None:
        """With `send`, this is one rank of a run whose records are joined, and reported, elsewhere."""
        self.report = Report()
        self._send, self._add_note = send, add_note and send is None

    def __enter__(self) -> Report:
        caller = sys._getframe(1)
        claim(caller.f_code.co_filename)
        self.report.cell = running_cell(caller)
        self._thread = threading.get_ident()
        self._recorder = Recorder.open_block()
        self._recorder.send = self._send or self._recorder.send
        self._panel = Panel(self._recorder)
        return self.report

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        failed = error is not None and not (isinstance(error, SystemExit) and error.code in (0, None))
        if error is not None and failed:
            self.report.error = Error(type(error).__name__, message_of(error))
        try:
            # In a child that the program has forked the recorder has stopped, and `observe` does nothing.
            self._recorder.observe(self._fill_report, error)
            self._recorder.observe(self._send_report)
        finally:
            self._panel.dismiss()
            self._recorder.close_block(self._thread)
        if error is not None:
            detours.clean_traceback(error)
            if self.report.findings and self._add_note:
                _add_note(error, f"\n{self.report}")

    def note(self, text: str) -> None:
        """Add a sentence to the report about something that differed from a plain run."""
        self._recorder.note(text)

    def _fill_report(self, error: BaseException | None) -> None:
        findings = self.report.findings
        if isinstance(error, Exception):  # an exit or an interrupt needs no diagnosis
            answer = next(filter(None, map(self._panel.explain, _chain(error))), None)
            failure = sites.raised_at(error.__traceback__)
            findings.append(answer or cannot_tell(f"this {type(error).__name__}", failure))
        known = set(map(_causes, findings))
        findings += [finding for finding in self._panel.conclude() if _causes(finding) not in known]
        findings.sort(key=lambda finding: finding.kind == UNKNOWN)

    def _send_report(self) -> None:
        evidence = self._panel.evidence() if self._send else []
        self.report.notes = self._recorder.notes + self._panel.notes
        if self._send:
            for record in (*evidence, self.report):
                self._send(record)


def running_cell(frame: Any) -> str | None:
    """The file name of the notebook cell that is running, if one is."""
    file = sites.running_module(frame)
    return file if file and is_cell_name(file) else None


def _causes(finding: Finding) -> tuple[Any, ...]:
    """What makes two findings one fault: their kind, and the lines that they accuse."""
    return finding.kind, *((span.file, span.line) for span in finding.spans if span.role == "cause")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and those that it was raised from."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _add_note(error: BaseException, note: str) -> None:
    # Not through `add_note`, which an exception that is a frozen dataclass refuses.
    with contextlib.suppress(AttributeError, TypeError):  # the program has made `__notes__` something else
        notes = vars(error).setdefault("__notes__", [])
        if note not in notes:
            notes.append(note)
