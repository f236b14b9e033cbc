"""One file for each kind of fault, named after it. A new file here is a new rule: nothing else lists them.

No rule imports another. `_rule.py` says what a rule is; the other files with an underscore
are parts of rules.
"""

import functools
import importlib
import pkgutil

from gradclinic.explain.rules._rule import Rule

__all__ = ["Rule", "all_rules"]


@functools.cache
def all_rules() -> list[type[Rule]]:
    """The rules, in the order of their files' names."""
    rules = []
    for file in pkgutil.iter_modules(__path__):
        if not file.name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{file.name}")
            classes = [value for value in vars(module).values() if isinstance(value, type)]
            rules += [each for each in classes if issubclass(each, Rule) and each is not Rule]
    return rules
