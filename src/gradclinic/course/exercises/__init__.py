"""What each exercise is judged by, out of the learner's sight. Each lesson has a file, keyed by number."""

import importlib
import importlib.util
import re
from typing import Any


def find(number: str) -> Any:
    """The `Prediction`, `FindTheLine`, `Repair` or `Build` of an exercise such as "2.3"."""
    if not (isinstance(number, str) and re.fullmatch(r"\d+\.\d+", number)):
        raise ValueError(f'an exercise is named by its number in quotes, such as "2.3", not {number!r}')
    module = f"{__name__}.lesson_{int(number.partition('.')[0]):02}"
    known = importlib.import_module(module).EXERCISES if importlib.util.find_spec(module) else {}
    if number not in known:
        raise ValueError(f"there is no exercise {number}")
    return known[number]
