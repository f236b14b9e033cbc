"""Run a learner's function, here or on ranks, and name how it ended."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from gradclinic.ranks import launch

# The short names that the lessons give to torch's errors, and the words that identify each.
ERRORS = {
    "graph freed": "backward through the graph a second time",
    "modified in place": "modified by an inplace operation",
    "leaf in place": "leaf Variable that requires grad is being used in an in-place",
    "no grad path": "does not require grad and does not have a grad_fn",
    "ready twice": "mark a variable ready only once",
    "unfinished reduction": "Expected to have finished reduction",
    "missing attribute": "object has no attribute",
    "wrong keys": "key(s) in state_dict",
}
STUCK = "stuck"
RUNS = "runs"


@dataclass(frozen=True)
class Outcome:
    """What each rank returned (one value without ranks), or the name of the failure."""

    values: tuple[Any, ...] = ()
    failure: str | None = None
    posts: tuple[Any, ...] = ()  # what the ranks sent on the way

    @property
    def summary(self) -> Any:
        """The failure's name, "runs" if nothing was returned, or the value (a list if ranks differ)."""
        if self.failure:
            return self.failure
        values = [plain(value) for value in self.values]
        if not all(same(value, values[0]) for value in values):
            return values
        return RUNS if values[0] is None else values[0]


def attempt(function: Callable[..., Any], ranks: int, timeout: float) -> Outcome:
    """Call `function()`, or `function(rank)` on each of `ranks` CPU ranks."""
    if ranks:
        result = launch(function, ranks, timeout, backend="gloo")
        posts, failure = tuple(chain(*result.posts)), result.failure
        if failure is None:
            return Outcome(tuple(result.values), posts=posts)
        name = _name(failure.type, failure.message) if failure.how == "raised" else STUCK
        return Outcome(failure=name, posts=posts)
    try:
        with torch.random.fork_rng(devices=[]):
            return Outcome((function(),))
    except Exception as error:  # the learner's code may raise anything, and that is an outcome
        return Outcome(failure=_name(type(error).__name__, str(error)))


def _name(kind: str, message: str) -> str:
    return next((name for name, words in ERRORS.items() if words in message), f"{kind}: {message}")


def plain(value: Any) -> Any:
    """Tensors and tuples as numbers and lists, so that any spelling of a value compares equal."""
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def same(a: Any, b: Any) -> bool:
    """Equality of plain values, up to rounding in numbers and case in words."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return abs(a - b) <= 1e-6 + 1e-4 * abs(b)
    if isinstance(a, str) and isinstance(b, str):
        return a.strip().lower() == b.strip().lower()
    return bool(a == b)


def shown(value: Any) -> str:
    """A plain value as text that is the same on every machine."""
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
