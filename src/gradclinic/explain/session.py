"""`explain()`: start the recorder, and turn what it saw into a report."""

import sys
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

from gradclinic import _torch
from gradclinic._frames import claim
from gradclinic.explain import sites
from gradclinic.explain.cuts import Cuts
from gradclinic.explain.drift import Drift
from gradclinic.explain.freed import Freed
from gradclinic.explain.overwrites import Overwrites
from gradclinic.explain.recorder import Recorder
from gradclinic.explain.report import Error, Finding, Report, unknown
from gradclinic.explain.silent import Silent
from gradclinic.explain.wrappers import Wrappers

_FAMILIES = (Freed, Overwrites, Silent, Cuts, Wrappers, Drift)


class Session:
    """One `with explain()` block. Blocks that overlap share a recorder, which the last one stops."""

    _recorder: Recorder | None = None
    _open = 0

    def __init__(self, send: Callable[[Any], None] | None = None, add_note: bool = True) -> None:
        """With `send`, this is one rank of a run whose records are joined, and reported, elsewhere."""
        self.report = Report()
        self._send, self._add_note = send, add_note and send is None

    def __enter__(self) -> Report:
        self.report.cell = sites.cell_of(sys._getframe(1))
        claim(sys._getframe(1).f_code.co_filename)
        if Session._recorder is None:
            Session._recorder = Recorder()
            Session._recorder.start(_FAMILIES)
        Session._open += 1
        self.recorder = Session._recorder
        self.recorder.send = self._send or self.recorder.send
        self._known = self._silent_findings()
        self._mode = _torch.mode_set(self.recorder, True)
        self._mode.__enter__()
        return self.report

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is not None and not (isinstance(error, SystemExit) and error.code in (0, None)):
                self.recorder.safely(self._explain, error)
            self.report.findings += [found for found in self._silent_findings() if found not in self._known]
            self.report.findings.sort(key=lambda finding: finding.kind == "unknown")
            self.report.notes = list(self.recorder.notes)
            if self._send is not None:
                for drift in (family for family in self.recorder.families if isinstance(family, Drift)):
                    self._send(self.recorder.safely(drift.evidence))
                self._send(self.report)
        finally:
            self._mode.__exit__(None, None, None)
            Session._open -= 1
            if not Session._open:
                Session._recorder = None
                self.recorder.stop()
        if error is not None and self.report.findings and self._add_note:
            note = f"\n{self.report}"
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)

    def _silent_findings(self) -> list[Finding]:
        return [
            found
            for family in self.recorder.families
            for found in self.recorder.safely(family.conclude) or ()
        ]

    def _explain(self, error: BaseException) -> None:
        self.report.error = Error(type(error).__name__, str(error))
        if not isinstance(error, Exception):
            return  # an exit or an interrupt needs no diagnosis
        findings = (self.recorder.safely(self.recorder.diagnose, link, None) for link in _chain(error))
        failure = sites.raised_at(error.__traceback__)
        self.report.findings.append(
            next(filter(None, findings), None) or unknown(f"this {type(error).__name__}", failure)
        )
        error.__traceback__ = sites.without_own_frames(error.__traceback__)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and those that it was raised from."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__
