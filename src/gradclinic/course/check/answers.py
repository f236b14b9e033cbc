"""Understand an answer however it was typed."""

import ast
import re
from typing import Any

from gradclinic.course.check.outcome import ERRORS, RUNS, STUCK, Outcome, plain, same
from gradclinic.course.text import headline

# What else people call each outcome, `explain`'s names for them included.
_SYNONYMS = {
    RUNS: ("run", "it runs", "runs fine", "no error", "nothing raises", "ok", "works", "it works"),
    STUCK: ("hang", "hangs", "it hangs", "deadlock", "timeout", "timed out", "times out"),
    "graph freed": ("freed", "freed graph", "graph was freed", "the graph was freed"),
    "modified in place": ("modified inplace", "inplace modified", "inplace", "in place"),
    "leaf in place": ("leaf inplace",),
    "ready twice": ("marked ready twice", "marked as ready twice"),
    "unfinished reduction": ("unused parameters",),
    "missing attribute": ("attributeerror", "wrapper attribute", "replica state lost"),
}
_ON_EVERY_RANK = re.compile(r" on (both|each|every|all)( ranks?)?$")
_SHORTEST_QUOTE = 12  # characters; anything shorter could come from many messages


def meaning(answer: Any) -> Any:
    """A typed answer as a plain value, or as the short name of an outcome."""
    if not isinstance(answer, str):
        return plain(answer)
    try:
        literal = _ON_EVERY_RANK.sub("", answer.strip()).replace("tensor(", "(")
        return meaning(ast.literal_eval(literal))
    except (ValueError, SyntaxError):
        words = _words(answer)
    for name, torchs_words in ERRORS.items():
        if _words(torchs_words) in words:
            return name
    for name in (*ERRORS, RUNS, STUCK):
        spellings = (name, *_SYNONYMS.get(name, ()))
        if words in spellings or words.removeprefix("raises ").removesuffix(" error") in spellings:
            return name
    return answer


def describes(answer: Any, outcome: Outcome) -> bool:
    """Is `answer` a true account of how the run ended?"""
    meant, actual = meaning(answer), outcome.summary
    if same(meant, actual) or same(plain(answer), actual):
        return True
    if outcome.failure is None:
        return same(meant, [actual] * len(outcome.values))  # the same value, given once for each rank
    if not isinstance(meant, str):
        return False
    quoted = _words(meant).removeprefix("runtimeerror").strip()
    return len(quoted) >= _SHORTEST_QUOTE and quoted in _words(headline("", outcome.failure.message))


def letter(answer: Any, lettered: dict[str, str]) -> str | None:
    """The letter that an answer names: "C", "c", "line C", "# C", or the code of that line."""
    if not isinstance(answer, str):
        return None
    words = _words(answer)
    if single := re.fullmatch("(?:line )?([a-z])", words):
        return single[1].upper()
    for name, code in lettered.items():
        if words in (_words(code), _words(f"{code} {name}")):
            return name
    return None


def _words(text: str) -> str:
    """The text in lower case, with no punctuation or underscores."""
    return " ".join(re.findall(r"[a-z0-9]+", text.lower()))
