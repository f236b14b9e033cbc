"""The ranks entered different collectives.

Collectives pair up by their order. If one rank makes a call that another does not, they hang, crash or
exchange the wrong data. The causes are what each side ran that the other did not.

```python
def example(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(1))
    dist.all_reduce(torch.ones(1000))
```

Fix: have every rank make the same collectives, in the same order and with the same sizes.
"""

from collections import defaultdict

from gradclinic.explain.findings import Finding
from gradclinic.explain.group.logs import Group, Parting, Turn, disagree
from gradclinic.explain.record.collectives import Collective, DdpTask
from gradclinic.explain.rules._rule import Rule
from gradclinic.explain.wording import Spans, named_ranks, span

Side = tuple[Collective, list[int]]  # a collective, and the ranks that entered it


class CollectiveMismatch(Rule):
    kind = "collective_mismatch"
    lesson = "08_hangs_and_drift"

    @classmethod
    def explain_group(cls, group: Group) -> Finding | None:
        if group.ranks_behind:
            return None  # the ranks are out of step only because a reduction never finished
        if parting := group.met_wrong_partner:
            return cls._explain(parting, group)
        if not (group.waited and group.partings):
            return None
        if len(group.partings) == 1:
            return cls._explain(group.partings[0], group)
        # In several process groups, each waits for a rank that is waiting in another.
        turns = [parting.showed for parting in group.partings]
        waits = {rank: entry for turn in turns for rank, entry in turn.items() if entry}
        crossed = {rank: waits.get(rank) for rank in sorted(set().union(*turns))}
        return cls._explain(Parting(crossed, crossed), group)

    @classmethod
    def conclude_group(cls, group: Group) -> list[Finding]:
        """Collectives that do not match can still return, with the wrong data."""
        unnoticed = [parting for parting in group.partings if disagree(parting.showed)]
        return [cls._explain(unnoticed[0], group)] if unnoticed and group.ending is None else []

    @classmethod
    def _explain(cls, parting: Parting, group: Group) -> Finding:
        ranks_by_entry: dict[Collective | None, list[int]] = defaultdict(list)
        for rank, entry in parting.began.items():
            ranks_by_entry[entry].append(rank)
        sides = [(entry, ranks) for entry, ranks in ranks_by_entry.items() if entry]
        sides.sort(key=lambda side: len(side[1]))  # the odd one out first
        odd = sides[0][0]

        if len(sides) > 1 and len({(entry.name, entry.site, entry.group) for entry, _ in sides}) == 1:
            message = f"the ranks ran {odd.name} with different sizes or sources"
            spans = span("cause", odd.site, "the ranks disagree on its size or source")
            fix = _SAME_MODEL if odd.task else _SAME_SIZES
        else:
            doings = [
                f"{named_ranks(ranks)} {_doing(entry, ranks[0], group)}"
                for entry, ranks in ranks_by_entry.items()
            ]
            message = f"the ranks fell out of step: {', while '.join(doings)}"
            spans = _causes(sides[:2], parting.began)
            fix = _remedies(sides[:2], parting.began, group)
        spans = _line_by_line(spans + _failures(parting.showed, group))
        return cls.finding(message, fix, spans, ranks=tuple(parting.began))


_SAME_MODEL = "Build the same model on every rank."
_SAME_SIZES = (
    "Give every rank the same shapes, types and source: pad to one size, or use `all_gather_object`."
)


def _doing(entry: Collective | None, rank: int, group: Group) -> str:
    if entry:
        return f"ran {entry.name}"
    return "had ended" if group.finished(rank) else "never came"


def _causes(sides: list[Side], turn: Turn) -> Spans:
    spans: Spans = ()
    for entry, ranks in sides:
        others = named_ranks([rank for rank in turn if rank not in ranks])
        spans += span("cause", entry.site, f"{named_ranks(ranks)} ran {entry.name} here; {others} did not")
    site = sides[0][0].site
    if len(sides) == 1 and site:
        spans += span("cause", site.caller, f"{site.function} was reached from here")
    return spans


def _failures(turn: Turn, group: Group) -> Spans:
    spans: Spans = ()
    for rank, entry in turn.items():
        if entry:
            spans += span("failure", entry.site, f"rank {rank} waited in {entry.name}")
        elif not group.finished(rank):
            spans += span("failure", group.standing(rank), f"rank {rank} was still here")
    return spans


def _line_by_line(spans: Spans) -> Spans:
    """The same spans, with those that share a line next to each other."""
    places = [(each.file, each.line) for each in spans]
    return tuple(sorted(spans, key=lambda each: places.index((each.file, each.line))))


def _remedies(sides: list[Side], turn: Turn, group: Group) -> str:
    """A remedy for each side. The records cannot tell one rank's extra call from another's missing one."""
    remedies = []
    for entry, ranks in sides:
        others = [rank for rank in turn if rank not in ranks]
        others_ran_it_before = any(each.site == entry.site for each in group.sent(others[0], Collective))
        if entry.task is DdpTask.BROADCAST_BUFFERS and not others_ran_it_before:
            return "To run the model on some ranks only, as for validation, call `model.module`."
        if entry.task:
            remedies.append(
                f"If {named_ranks(others)} skipped a batch or ran out, have all ranks skip or stop together, "
                "or loop inside `model.join()`, which keeps weights in step but not an optimizer's state."
            )
        elif others_ran_it_before:
            remedies.append(f"Have every rank run that {entry.name} equally often.")
        else:
            remedies.append(
                f"If that {entry.name} is under a condition that not all ranks meet, move it out."
            )
    if not group.cannot_go_on:
        remedies.append("If a rank was only slow, raise the group's timeout.")
    return " ".join(dict.fromkeys(remedies))
