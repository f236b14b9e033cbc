"""Checks of a prediction, of a line found, and of a toy against torch."""

import contextlib
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gradclinic import explain
from gradclinic.course.check.outcome import attempt, plain, same, shown
from gradclinic.course.check.verdict import Verdict
from gradclinic.script import explain_ranks

UNANSWERED = Verdict(False, "no answer. Replace None with yours and run the cell again.")
NEAR_MISSES = {
    "failure": "That is where the fault came to light. What happened earlier to make this line fail?",
    "origin": "That is where the tensor came from. Which later line did something to it?",
}


def prediction(answer: Any, experiment: Callable[..., Any], ranks: int = 0, timeout: float = 20) -> Verdict:
    """Compare `answer` with what `experiment` returns, or with the short name of its error."""
    if answer is None:
        return UNANSWERED
    actual = attempt(experiment, ranks, timeout).summary
    if same(plain(answer), actual) or (ranks and same(plain(answer), [actual] * ranks)):
        return Verdict(True, f"the run gave {shown(actual)}.")
    table = (("you predicted", "the run gave"), (shown(plain(answer)), shown(actual)))
    return Verdict(False, "the run went another way.", table)


def line(answer: str | None, program: Callable[..., Any], ranks: int = 0, timeout: float = 20) -> Verdict:
    """Is the line of `program` whose comment is the letter `answer` the cause that `explain` finds?"""
    if answer is None:
        return UNANSWERED
    if not isinstance(answer, str) or not re.fullmatch("[A-Z]", letter := answer.strip().upper()):
        return Verdict(False, f'the answer is one letter in quotes, such as "A", not {answer!r}.')
    if ranks:
        report = explain_ranks(program, ranks, timeout, backend="gloo")
    else:
        with contextlib.suppress(Exception), explain() as report:
            program()
    spans = report.findings[0].spans if report.findings else ()
    lettered = [(mark[1], span) for span in spans if (mark := re.search(r"# ([A-Z])\s*$", span.source))]
    if not any(span.role == "cause" for _, span in lettered):
        return Verdict(False, "no lettered line of this program causes a fault. Undo your edits to it.")
    chosen = {span.role: span for name, span in lettered if name == letter}
    if "cause" in chosen:
        return Verdict(True, f"line {letter} is the cause ({chosen['cause'].label}).")
    remarks = tuple(NEAR_MISSES[role] for role in chosen)[:1]
    return Verdict(False, f"line {letter} is not the cause.", remarks=remarks)


def against_torch(
    yours: Any, torchs: Any, programs: Sequence[Callable[..., Any]], ranks: int = 0, timeout: float = 20
) -> Verdict:
    """Does each `program(yours)` end as `program(torchs)` does? On ranks it is `program(yours, rank)`."""
    if not programs:
        raise ValueError("programs is empty: there is nothing to compare")
    table, wrong = [("program", "torch", "yours", "")], 0
    for program in programs:
        expected, actual = (attempt(partial(program, x), ranks, timeout).summary for x in (torchs, yours))
        agree = same(actual, expected)
        wrong += not agree
        table.append((program.__name__, shown(expected), shown(actual), "" if agree else "<- differs"))
    if wrong:
        return Verdict(False, f"{wrong} of {len(programs)} programs end differently.", tuple(table))
    return Verdict(True, "every program ends as it does with torch.", tuple(table))
