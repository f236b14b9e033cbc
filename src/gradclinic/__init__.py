"""Draw autograd graphs, run DDP ranks from a cell, and find the line behind an autograd error."""

from typing import Any

from gradclinic.explain import explain
from gradclinic.graph import draw
from gradclinic.ranks import run_ranks
from gradclinic.replicas import DataParallel

__all__ = ["DataParallel", "draw", "explain", "run_ranks"]


def load_ipython_extension(ipython: Any) -> None:
    """Register `%%ddp` and `%%explain`; `%load_ext gradclinic` calls this."""
    from gradclinic import magics

    magics.register(ipython)
