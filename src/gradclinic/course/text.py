"""The wording that checks, comparisons and widgets share."""

import re
from collections.abc import Mapping, Sequence
from typing import Any


def headline(kind: str, message: str) -> str:
    """An error's name and first sentence."""
    sentence = re.split(r"(?<=\.)\s|\n", message.strip(), maxsplit=1)[0]
    return f"{kind}: {sentence}".strip(": ")


def columns(rows: Sequence[Sequence[str]]) -> str:
    """Rows of text, padded so that their columns line up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def check_functions(functions: Any, argument: str = "variants") -> None:
    """Raise unless `functions`, which the caller knows as `argument`, is a dict from labels to functions."""
    if not isinstance(functions, Mapping) or not functions:
        raise TypeError(f"{argument} must be a dict from label to function, with at least one entry")
    for label, function in functions.items():
        if not callable(function):
            raise TypeError(f"{argument}[{label!r}] must be a function, not {type(function).__name__}")
