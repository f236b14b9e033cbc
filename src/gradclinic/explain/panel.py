"""The rules of one block: put the questions to each, and switch off one that fails."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gradclinic.explain.findings import Finding, message_of
from gradclinic.explain.group.logs import Evidence
from gradclinic.explain.record.events import Backward, Call, Listener, next_tick
from gradclinic.explain.record.recorder import Recorder, raise_if_from_signal
from gradclinic.explain.rules import Rule, all_rules


class _Answer(NamedTuple):
    """The finding for the latest error that torch raised. The error itself would keep its frames alive."""

    message: str
    finding: Finding
    tick: int


class Panel(Listener):
    """Asks the rules about each error as torch raises it, while the graph can still be read."""

    def __init__(self, recorder: Recorder) -> None:
        self.notes: list[str] = []
        self._recorder = recorder
        self._rules: list[Rule] = []
        self._latest: _Answer | None = None
        for kind in all_rules():
            try:
                rule = kind(recorder)
            except Exception as fault:
                self.notes.append(switched_off(kind, fault))
                continue
            self._rules.append(rule)
            recorder.listen(rule, on_fault=functools.partial(self._switch_off, rule))
        recorder.listen(self, on_fault=recorder.note_own_fault)

    def dismiss(self) -> None:
        for listener in (*self._rules, self):
            self._recorder.stop_listening(listener)

    def call_failed(self, call: Call, error: RuntimeError) -> None:
        self._diagnose(error, call.tick, lambda rule: rule.explain_call(call, error))

    def backward_failed(self, backward: Backward, error: BaseException) -> None:
        if isinstance(error, RuntimeError):
            self._diagnose(error, backward.run.op.tick, lambda rule: rule.explain_backward(backward, error))

    def _diagnose(self, error: RuntimeError, began: int, question: Callable[[Rule], Finding | None]) -> None:
        # An error passes up through outer calls, such as a checkpoint. The innermost answer stands.
        if self._latest and self._latest.tick > began and self._latest.message in message_of(error):
            return
        if finding := next(filter(None, self._ask(question)), None):
            self._latest = _Answer(message_of(error), finding, next_tick())

    def explain(self, error: BaseException) -> Finding | None:
        """Why this error is leaving the block. One that DataParallel raises again quotes the first."""
        if self._latest and self._latest.message in message_of(error):
            return self._latest.finding
        return next(filter(None, self._ask(lambda rule: rule.explain_error(error))), None)

    def conclude(self) -> list[Finding]:
        return [finding for findings in self._ask(lambda rule: rule.conclude()) for finding in findings]

    def evidence(self) -> list[Evidence]:
        answers = self._ask(lambda rule: Evidence(rule.kind, rule.evidence()))
        return [evidence for evidence in answers if evidence.data is not None]

    def _ask(self, question: Callable[[Rule], Any]) -> Iterator[Any]:
        """Each rule's answer in turn."""
        for rule in list(self._rules):
            try:
                answer = question(rule)
            except Exception as fault:
                raise_if_from_signal(fault)
                self._switch_off(rule, fault)
            else:
                yield answer

    def _switch_off(self, rule: Rule, fault: Exception) -> None:
        if rule in self._rules:
            self._rules.remove(rule)
            self._recorder.stop_listening(rule)
            self.notes.append(switched_off(type(rule), fault))


def switched_off(rule: type[Rule], fault: Exception) -> str:
    """The note for a rule that has raised."""
    return f"the check for {rule.kind} was switched off, by a fault of its own ({type(fault).__name__})."
