"""Draw autograd graphs, run DDP ranks from a cell, and find the line behind an autograd error.

Importing this package does not import torch: each part does that when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from gradclinic.explain import explain

if TYPE_CHECKING:
    from gradclinic.graph import draw
    from gradclinic.ranks import run_ranks
    from gradclinic.replicas import DataParallel

__all__ = ["DataParallel", "draw", "explain", "run_ranks"]

_MODULE_OF = {"DataParallel": "replicas", "draw": "graph", "run_ranks": "ranks"}


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"gradclinic.{_MODULE_OF[name]}"), name)
    if name in _MODULE_OF.values():
        return importlib.import_module(f"gradclinic.{name}")
    raise AttributeError(f"module 'gradclinic' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(ipython: Any) -> None:
    """Register `%%ddp` and `%%explain`; `%load_ext gradclinic` calls this."""
    from gradclinic.ranks import head_start

    head_start.give()  # first, because the next line takes seconds
    from gradclinic import magics

    magics.register(ipython)
