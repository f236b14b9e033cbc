"""Record what the user's lines did, diagnose each family of failure, and report.

`recorder` watches the run and keeps `records`. `freed`, `overwrites`, `silent`, `cuts`, `wrappers`, `ddp` and
`collectives` each diagnose one family; `joined` compares the ranks. `report` is the result and `render` shows it.
"""

from gradclinic.explain.report import Finding, Report, Span
from gradclinic.explain.session import explain

__all__ = ["Finding", "Report", "Span", "explain"]
