"""What a diagnosis says, as plain data, and its stored form."""

import json
import linecache
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from gradclinic.explain import render
from gradclinic.explain.sites import Site

Role = Literal["origin", "cause", "failure", "related"]

LESSONS = {
    "no_grad_path": "01_the_graph",
    "graph_freed": "02_graph_freed",
    "inplace_modified": "03_inplace_version",
    "leaf_inplace": "03_inplace_version",
    "silent_overwrite": "03_inplace_version",
    "unused_parameters": "04_how_ddp_syncs",
    "ready_twice": "05_ready_twice",
    "wrapper_attribute": "07_dataparallel_attributes",
    "replica_state_lost": "07_dataparallel_attributes",
    "collective_mismatch": "08_hangs_and_drift",
    "rank_divergence": "08_hangs_and_drift",
}


@dataclass(frozen=True)
class Span:
    """One of the user's lines, and the part that it played."""

    role: Role
    file: str
    line: int
    label: str
    source: str = ""
    function: str = ""


@dataclass(frozen=True)
class Finding:
    """One fault: what happened, on which lines, and what to do about it."""

    kind: str
    message: str
    fix: str
    spans: tuple[Span, ...] = ()
    parameters: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    lesson: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "lesson", self.lesson or LESSONS.get(self.kind))


@dataclass(frozen=True)
class Error:
    """What the run raised, or how a rank ended without raising."""

    type: str
    message: str


@dataclass
class Report:
    """The outcome of a recorded run. The finding that explains the error comes first."""

    error: Error | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the recorder could not see
    cell: str | None = field(default=None, compare=False)  # the file name that stands for "this cell"

    def relative_to(self, folder: Path) -> "Report":
        """The same report, with the files under `folder` named from there."""

        def moved(span: Span) -> Span:
            path = Path(span.file)
            return replace(span, file=str(path.relative_to(folder))) if path.is_relative_to(folder) else span

        return replace(self, findings=[replace(f, spans=tuple(map(moved, f.spans))) for f in self.findings])

    def to_json(self) -> str:
        stored = {name: value for name, value in asdict(self).items() if name != "cell"}
        return json.dumps(stored, indent=2) + "\n"

    def __repr__(self) -> str:
        return render.text(self)

    def _repr_html_(self) -> str:
        return render.html(self)


def span(role: Role, site: Site | None, label: str) -> tuple[Span, ...]:
    """The span for a site, as a tuple to add to others; empty where the site is not known."""
    if site is None:
        return ()
    source = linecache.getline(site.file, site.line).strip()
    return (Span(role, site.file, site.line, label, source, site.function),)


def cause_spans(site: Site | None, label: str, *others: Site | None) -> tuple[Span, ...]:
    """A cause, and its call too if it alone lies in a helper, which may only be called too soon."""
    spans = span("cause", site, label)
    functions = {other.function for other in others if other}
    if site and functions and site.function not in functions and not site.in_forward:
        spans += span("cause", site.caller, f"{site.function} was reached from here")
    return spans


def listed(items: Iterable[object], limit: int = 3) -> str:
    """`a`, `a and b`, or `a, b, c and 4 more`."""
    words = [str(item) for item in items]
    if len(words) > limit + 1:
        words[limit:] = [f"{len(words) - limit} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def quoted(names: Iterable[str], limit: int = 3) -> str:
    return listed((f"`{name}`" for name in names), limit)


def unknown(message: str, failure: Site | None) -> Finding:
    """Say plainly that the error is none that this tool can explain."""
    fix = "Read the traceback. `explain` knows only failures of autograd, DDP and DataParallel."
    return Finding(
        "unknown", f"cannot tell what caused {message}", fix, span("failure", failure, "raised here")
    )
