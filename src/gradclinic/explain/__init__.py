"""Record what the user's lines did, diagnose each family of failure, and report.

session                             `explain()`: starts the recorder and asks for the findings
recorder, records, sites, names     what ran, on which of the user's lines, and what it is called
freed, overwrites, silent, cuts     one family of failure each, in one process
wrappers, ddp, drift                the same, under DataParallel and DDP
collectives, joined, torchrun       each rank's records, and what shows only when they are compared
report, render                      the result, and its look
"""

from gradclinic.explain.report import Finding, Report, Span
from gradclinic.explain.session import explain

__all__ = ["Finding", "Report", "Span", "explain"]
