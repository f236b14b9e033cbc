"""One report from every rank's records: collective_mismatch, and what only a comparison can confirm."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from gradclinic.explain.collectives import BUFFER_BROADCAST, Collective
from gradclinic.explain.ddp import Unfinished
from gradclinic.explain.drift import Evidence
from gradclinic.explain.report import Error, Finding, Report, Span, listed, quoted, span, unknown
from gradclinic.explain.sites import Site

Logs = Sequence[Sequence[Any]]  # what each rank sent, in order; one that came to an end sent its Report last
Turn = dict[int, Collective | None]  # what each rank of a group entered as its n-th collective

_COMMUNICATION = re.compile(
    r"gloo|NCCL|[Tt]imed out|Connection (closed|reset)|monitoredBarrier", re.IGNORECASE
)


@dataclass(frozen=True)
class Ending:
    """The run's first failure, as whoever watched the ranks saw it."""

    rank: int
    error: Error
    hang: bool = False  # it was stopped while it waited, and neither raised nor crashed
    standing: Sequence[Site | None] = ()


def join(logs: Logs, ending: Ending | None) -> Report:
    reports = [_last(log, Report) or Report() for log in logs]
    notes = list(dict.fromkeys(note for report in reports for note in report.notes))
    findings = []
    if ending is not None:
        findings.append(_explain(logs, reports, ending))
    elif unnoticed := [pair for pair in _turns(logs) if _disagree(pair[1])]:
        findings.append(_mismatch(*unnoticed[0], logs, ()))
    for rank, report in enumerate(reports):
        # A rank's "unknown" is mostly the echo of another's failure, and its drift is only a suspicion.
        sure = [finding for finding in report.findings if finding.kind not in ("unknown", "rank_divergence")]
        findings += [replace(finding, ranks=(rank,)) for finding in sure]
    if not any(finding.kind in ("collective_mismatch", "unused_parameters") for finding in findings):
        findings += _divergence([_last(log, Evidence) for log in logs])
    behind = [rank for rank, log in enumerate(logs) if _unfinished(log)]
    if 0 < len(behind) < len(logs):
        where = f"on {_ranks(behind)}, "
        findings = [
            replace(f, message=where + f.message) if f.kind == "unused_parameters" else f for f in findings
        ]
    findings.sort(key=lambda finding: finding.kind == "unknown")
    return Report(ending.error if ending else None, _merged(findings), notes)


def is_communication(error: Error) -> bool:
    """Whether an error tells of a peer that did not answer, more than of the rank that raised it."""
    return bool(_COMMUNICATION.search(error.message))


def proves_hang(logs: Logs) -> bool:
    """Whether ranks that have gone quiet can never go on, as opposed to one of them being slow."""
    turns = [turn for _, turn in _turns(logs)]
    ended = {rank for rank, log in enumerate(logs) if _last(log, Report)}
    waiting = {rank for turn in turns for rank, entry in turn.items() if entry}
    absent = {rank for turn in turns for rank, entry in turn.items() if entry is None}
    gone_on = {
        rank
        for rank in waiting | ended
        if _unfinished(logs[rank]) and not isinstance(logs[rank][-1], Unfinished)
    }
    return any(map(_disagree, turns)) or bool(gone_on) or bool(absent and absent <= ended | waiting)


def _unfinished(log: Sequence[Any]) -> Finding | None:
    latest = {record.reducer: record.finding for record in log if isinstance(record, Unfinished)}
    return next(filter(None, latest.values()), None)


def _explain(logs: Logs, reports: list[Report], ending: Ending) -> Finding:
    own = reports[ending.rank].findings if reports[ending.rank].error else []
    if own and own[-1].kind != "unknown" and not ending.hang:
        return replace(own[0], ranks=(ending.rank,))
    turns = list(_turns(logs))
    # A collective that met the wrong partner can fail in any way at all. One that met none only waits.
    stuck = [pair for pair in turns if _disagree(pair[1]) and pair[1].get(ending.rank)]
    # Ranks that were only stopped at a deadline may have been slow, with one a turn ahead by chance.
    waited = proves_hang(logs) if ending.hang else is_communication(ending.error)
    for rank, log in enumerate(logs) if stuck or waited or (turns and not own and not ending.hang) else ():
        # A rank whose reduction never finished goes on alone, and leaves the others waiting in theirs.
        if finding := _unfinished(log):
            return replace(finding, ranks=(rank,))
    if stuck or (waited and len(turns) == 1):
        return _mismatch(*(stuck or turns)[0], logs, ending.standing)
    if waited and turns:  # in different groups, each for a rank that waits in another
        waits = {rank: entry for _, turn in turns for rank, entry in turn.items() if entry}
        crossed = {rank: waits.get(rank) for rank in sorted({r for _, turn in turns for r in turn})}
        return _mismatch(crossed, crossed, logs, ending.standing)
    if ending.error.type == "timeout":
        return _out_of_time(logs, ending, [turn for _, turn in turns])
    return replace(own[-1] if own else _cut_short(ending), ranks=(ending.rank,))


def _out_of_time(logs: Logs, ending: Ending, turns: list[Turn]) -> Finding:
    """Say where each unfinished rank stood when the run was stopped. None of them raised."""
    unfinished = tuple(rank for rank, log in enumerate(logs) if not _last(log, Report))
    unanswered = {rank: entry for turn in turns for rank, entry in turn.items() if entry}
    places: dict[tuple[Site, str], list[int]] = defaultdict(list)
    for rank, site in enumerate(ending.standing):
        if site and rank in unfinished:
            entry = unanswered.get(rank)
            waiting = entry and entry.site and entry.site.place == site.place
            places[site, f"waiting in {entry.name}" if entry and waiting else "still here"].append(rank)
    spans: tuple[Span, ...] = ()
    for (site, doing), ranks in places.items():
        spans += span("failure", site, f"{_ranks(ranks)} {'were' if ranks[1:] else 'was'} {doing}")
    message = f"nothing raised: the run was stopped ({ending.error.message}), and may only have been slow"
    fix = "Allow more time. If a rank then stands at the same line, find out what that line waits for."
    return Finding("unknown", message, fix, spans, ranks=unfinished or (ending.rank,))


def _cut_short(ending: Ending) -> Finding:
    """Say how a rank ended that left no diagnosis: by a crash, a signal, an interrupt or an exit."""
    rank, error = f"rank {ending.rank}", ending.error
    site = ending.standing[ending.rank] if ending.standing else None
    if error.type == "aborted":
        what, fix = error.message, "There is no Python exception to explain. Read what the rank printed last."
    elif error.type == "killed":
        what, fix = error.message, "Look for what sent the signal, such as a memory or time limit."
    elif error.type == "Terminated":
        what, fix = f"was {error.message}", "torchrun sends that when a rank dies or the job is cancelled."
    elif error.type == "KeyboardInterrupt":
        what, fix = "was interrupted", "Run it again, and let it finish."
    elif error.type == "SystemExit":
        what, fix = f"called exit({error.message})", "Find out why the program chose to exit."
    else:
        return unknown(f"this {error.type} on {rank}", site)
    return Finding("unknown", f"{rank} {what}", fix, span("failure", site, f"{rank} was here when it ended"))


def _turns(logs: Logs) -> Iterator[tuple[Turn, Turn]]:
    """For each group: the turn at which its ranks parted ways, and the turn at which that showed."""
    groups: dict[Any, dict[int, list[Collective]]] = defaultdict(lambda: defaultdict(list))
    for rank, log in enumerate(logs):
        for record in log:
            if isinstance(record, Collective):
                groups[record.group][rank].append(record)
    for (_, members), entered in sorted(groups.items()):
        parted = None
        for row in zip_longest(*(entered[rank] for rank in members)):
            turn: Turn = dict(zip(members, row, strict=True))
            if None in row or _disagree(turn):
                yield parted or turn, turn
                break
            # Two barriers, or two sums of one size, pair up even if they are not meant for each other.
            parted = (parted or turn) if len({entry.site for entry in row}) > 1 else None


def _disagree(turn: Turn) -> bool:
    return len({entry.signature for entry in turn.values() if entry}) > 1


def _mismatch(parted: Turn, turn: Turn, logs: Logs, standing: Sequence[Site | None]) -> Finding:
    sides: dict[Collective | None, list[int]] = defaultdict(list)
    for rank, side in parted.items():
        sides[side].append(rank)
    # The odd one out first.
    entered = sorted(((entry, ranks) for entry, ranks in sides.items() if entry), key=lambda s: len(s[1]))
    first = entered[0][0]
    spans: tuple[Span, ...] = ()
    if len(entered) > 1 and len({(entry.name, entry.site, entry.group) for entry, _ in entered}) == 1:
        message = f"the ranks ran {first.name} with different sizes or sources"
        fix = (
            "Give every rank the same shapes, types and source: pad to one size, or use `all_gather_object`."
        )
        fix = "Build the same model on every rank." if first.name.startswith("DDP") else fix
        spans = span("cause", first.site, "the ranks disagree on its size or source")
    else:
        doings = [f"{_ranks(ranks)} {_doing(side, logs[ranks[0]])}" for side, ranks in sides.items()]
        message = f"the ranks fell out of step: {', while '.join(doings)}"
        fix = _mismatch_fix(entered, parted, logs)
        for entry, ranks in entered[:2]:
            others = _ranks([rank for rank in parted if rank not in ranks])
            spans += span("cause", entry.site, f"{_ranks(ranks)} ran {entry.name} here; {others} did not")
        if len(entered) == 1 and first.site:
            spans += span("cause", first.site.caller, f"{first.site.function} was reached from here")
    for rank, waited in turn.items():
        if waited:
            spans += span("failure", waited.site, f"rank {rank} waited in {waited.name}")
        elif standing and _doing(None, logs[rank]) == "never came":
            spans += span("failure", standing[rank], f"rank {rank} was still here")
    places = [(part.file, part.line) for part in spans]
    spans = tuple(sorted(spans, key=lambda part: places.index((part.file, part.line))))
    return Finding("collective_mismatch", message, fix, spans, ranks=tuple(parted))


def _doing(entry: Collective | None, log: Sequence[Any]) -> str:
    report = _last(log, Report)
    return f"ran {entry.name}" if entry else "had ended" if report and not report.error else "never came"


def _mismatch_fix(entered: list[tuple[Collective, list[int]]], turn: Turn, logs: Logs) -> str:
    """A remedy for each side. The records cannot tell one rank's extra call from another's missing one."""
    remedies = []
    for entry, ranks in entered[:2]:
        others = [rank for rank in turn if rank not in ranks]
        familiar = any(isinstance(r, Collective) and r.site == entry.site for r in logs[others[0]])
        if entry.name == BUFFER_BROADCAST and not familiar:
            return "To run the model on some ranks only, as for validation, call `model.module`."
        if entry.name.startswith("DDP"):
            remedies.append(
                f"If {_ranks(others)} skipped a batch or ran out, have all ranks skip or stop together, or "
                "loop inside `model.join()`, which keeps weights in step but not an optimizer's state."
            )
        elif familiar:
            remedies.append(f"Have every rank run that {entry.name} equally often.")
        else:
            remedies.append(
                f"If that {entry.name} is under a condition that not all ranks meet, move it out."
            )
    slow = ["If a rank was only slow, raise the group's timeout."] * (not proves_hang(logs))
    return " ".join(dict.fromkeys(remedies + slow))


def _divergence(evidence: list[Evidence | None]) -> list[Finding]:
    """Keep the suspicions that the weights bear out. Weights that differ with no suspect are told too."""
    if len(evidence) < 2 or None in evidence:
        return []
    ranks = [item for item in evidence if item]
    turns = sorted(set.intersection(*(set(item.samples) for item in ranks)))
    differing = {
        turn: [
            name
            for name in ranks[0].samples[turn]
            if all(name in item.samples[turn] for item in ranks)
            and _differ([item.samples[turn][name][0] for item in ranks])
        ]
        for turn in turns
    }
    still = {(index, name) for index, turn in dict(turns).items() for name in differing[index, turn]}
    norms = [{name: pair for _, group in item.suspects for name, pair in group.items()} for item in ranks]

    def confirmed(name: Any) -> bool:
        if not all(name in mine for mine in norms):
            return name in still
        # A parameter that began unequal, outside every wrapper, is each rank's own on purpose.
        return _differ([mine[name][1] for mine in norms]) and not _differ([mine[name][0] for mine in norms])

    findings = [
        replace(finding, ranks=(rank,))
        for rank, item in enumerate(ranks)
        for finding, group in item.suspects
        if any(map(confirmed, group))
    ]
    if findings or not still:
        return findings
    turn = next(turn for turn in turns if any((turn[0], name) in still for name in differing[turn]))
    names = tuple(differing[turn])
    writes = dict.fromkeys(item.samples[turn][names[0]][1] for item in ranks)
    spans = sum((span("cause", site, "last written here before they differed") for site in writes), ())[:2]
    message = f"the ranks hold different values of {quoted(names)}, although their gradients were averaged"
    fix = (
        "DDP copies weights only when it wraps them. Load and initialise before wrapping, and give every "
        "rank the same steps at the same learning rate."
    )
    return [Finding("rank_divergence", message, fix, spans, names, tuple(range(len(ranks))))]


def _differ(values: list[float]) -> bool:
    return any(not math.isclose(v, values[0], rel_tol=1e-6) and repr(v) != repr(values[0]) for v in values)


def _merged(findings: list[Finding]) -> list[Finding]:
    """The same finding from several ranks, once."""
    ranks: dict[Finding, list[int]] = defaultdict(list)
    for finding in findings:
        ranks[replace(finding, ranks=())] += finding.ranks
    return [replace(finding, ranks=tuple(sorted(set(seen)))) for finding, seen in ranks.items()]


def _last(log: Sequence[Any], kind: type) -> Any:
    return next((record for record in reversed(log) if isinstance(record, kind)), None)


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listed(ranks)}"
