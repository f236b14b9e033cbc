"""Record what the user's lines did, diagnose each family of failure, and report.

session                             `explain()`: starts the recorder and asks for the findings
recorder, history, records          what ran, and what became of each node
sites, names                        the user's lines, and the user's names for things
freed, overwrites, silent, cuts     one family of failure each, in one process
wrappers, ddp, drift                the same, under DataParallel and DDP
collectives, joined, torchrun       each rank's records, and what shows only when they are compared
report, render                      the result, and its look
"""

from gradclinic.explain.report import Finding, Report, Span
from gradclinic.explain.session import explain

__all__ = ["Finding", "Report", "Span", "explain"]
