"""Record what the user's lines did, diagnose each family of failure, and report.

session                             starts the recorder and asks for the findings
recorder, history, records          what ran, and what became of each node
sites, names                        the user's lines, and the user's names for things
freed, overwrites, silent, cuts     one family of failure each, in one process
wrappers, ddp, drift                the same, under DataParallel and DDP
collectives, joined, torchrun       each rank's records, and what shows only when they are compared
report, render                      the result, and its look
"""

from typing import TYPE_CHECKING

from gradclinic.explain.report import Finding, Report, Span

if TYPE_CHECKING:
    from gradclinic.explain.session import Session

__all__ = ["Finding", "Report", "Span", "explain"]


def explain() -> "Session":
    """Record a block of PyTorch code, and name the lines behind its failure.

        with gradclinic.explain() as report:
            train()

    An exception leaves the block unchanged but for a note that holds the report. Faults that raise
    nothing are in `report.findings` once the block has ended.
    """
    from gradclinic.explain.session import Session  # and with it torch

    return Session()
