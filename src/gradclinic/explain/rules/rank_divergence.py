"""The ranks' weights drifted apart, and nothing raised.

DDP makes the weights equal once, and from then on only averages gradients. The causes are the forward and
backward whose gradients were never averaged, or else the last write before the weights differed.

```python
def example(rank):
    ddp = DistributedDataParallel(nn.Linear(2, 1))
    ddp.module(torch.randn(2)).backward()
    torch.optim.SGD(ddp.parameters(), lr=0.1).step()
```

Fix: train through the wrapper, outside `no_sync` before each step, with the same steps on every rank.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gradclinic.explain.findings import Finding
from gradclinic.explain.group.logs import Group
from gradclinic.explain.record.averaging import OUTSIDE, Gap, Local, Name, Sample, Samples
from gradclinic.explain.rules._rule import Rule
from gradclinic.explain.wording import Spans, quoted, span

# For each gap in the averaging: the message's end, what the forward line did, and the fix.
_WORDS = {
    Gap.NO_SYNC: (
        "the last backward before the step ran under `no_sync`",
        "this forward ran under `no_sync`",
        "Run the last forward and backward before each step outside `no_sync`.",
    ),
    Gap.BYPASS: (
        "the forward went round the DDP wrapper",
        "computed here, without the wrapper",
        "Call the DDP wrapper itself, not `.module` or `.forward` of the model inside, whenever you train.",
    ),
    Gap.LATE: (
        "this backward came after DDP had finished averaging, which it does once for each forward",
        "computed here, outside the wrapped forward",
        "Compute every output in one wrapped forward, add the losses and call backward once.",
    ),
    Gap.AUTOGRAD_GRAD: (
        "DDP averages only what `backward()` leaves in `.grad`",
        "",
        "Call `backward()` on the loss, or all-reduce these gradients yourself.",
    ),
    Gap.UNKNOWN_TO_DDP: (
        "DDP knows only the parameters that its module had, with `requires_grad`, when it was wrapped",
        "used here",
        "Put them inside the wrapped module, or wrap again after adding or unfreezing them.",
    ),
}


class Norms(NamedTuple):
    """A weight's norm when it was first seen, and after its latest update from an unaveraged gradient."""

    first: float
    last: float


class Suspicion(NamedTuple):
    """What one rank would report, and the weights that could bear it out."""

    finding: Finding
    norms: dict[Name, Norms]


class Evidence(NamedTuple):
    suspicions: list[Suspicion]
    samples: Samples


class RankDivergence(Rule):
    kind = "rank_divergence"
    lesson = "08_hangs_and_drift"

    def conclude(self) -> list[Finding]:
        """A rank that is on its own can be sure only of the parameters inside a wrapped module."""
        if self.recorder.send:
            return []
        suspicions = self._suspicions()
        return [each.finding for each in suspicions if all(name.wrapper != OUTSIDE for name in each.norms)]

    def evidence(self) -> Evidence:
        return Evidence(self._suspicions(), self.recorder.averaging.samples())

    def _suspicions(self) -> list[Suspicion]:
        """One for each backward whose unaveraged gradients were used in an update."""
        by_cause: dict[object, tuple[Local, dict[Name, Norms]]] = {}
        for name, local, first_norm, last_norm in self.recorder.averaging.local_updates(since=self.began):
            _, norms = by_cause.setdefault((local.gap, local.backward, name.wrapper == OUTSIDE), (local, {}))
            norms[name] = Norms(first_norm, last_norm)
        return [Suspicion(self._explain(local, list(norms)), norms) for local, norms in by_cause.values()]

    def _explain(self, local: Local, weights: list[Name]) -> Finding:
        reason, forward_label, fix = _WORDS[local.gap]
        names = tuple(name.parameter for name in weights)
        spans = span("cause", local.forward, forward_label)
        spans += span("cause", local.backward, "these gradients were never averaged")
        spans += span("failure", local.step, "each rank steps on its own gradients here")
        return self.finding(f"the ranks drift apart in {quoted(names)}: {reason}", fix, spans, names)

    @classmethod
    def conclude_group(cls, group: Group) -> list[Finding]:
        """Keep the suspicions that the weights bear out. Weights that differ with no suspect are told too."""
        ranks: list[Evidence] = group.evidence(cls.kind)
        if len(ranks) < 2 or group.fell_out_of_step:
            return []
        differing = _differing([evidence.samples for evidence in ranks])
        latest = {wrapper: names for (wrapper, _), names in differing.items()}
        still_differ = {name for names in latest.values() for name in names}
        findings = [
            replace(suspicion.finding, ranks=(rank,))
            for rank, evidence in enumerate(ranks)
            for suspicion in evidence.suspicions
            if any(_is_borne_out(name, ranks, still_differ) for name in suspicion.norms)
        ]
        if findings or not still_differ:
            return findings
        turn, names = next((turn, names) for turn, names in differing.items() if still_differ & set(names))
        return [cls._without_suspect(names, [evidence.samples[turn] for evidence in ranks])]

    @classmethod
    def _without_suspect(cls, weights: list[Name], samples: Sequence[dict[Name, Sample]]) -> Finding:
        spans: Spans = ()
        for site in dict.fromkeys(sample[weights[0]].last_write for sample in samples):
            spans += span("cause", site, "last written here before they differed")
        names = tuple(name.parameter for name in weights)
        message = (
            f"the ranks hold different values of {quoted(names)}, although their gradients were averaged"
        )
        fix = (
            "DDP copies weights only when it wraps them. Load and initialise before wrapping, and give every "
            "rank the same steps at the same learning rate."
        )
        return cls.finding(message, fix, spans[:2], names, tuple(range(len(samples))))


def _differing(ranks: list[Samples]) -> dict[tuple[int, int], list[Name]]:
    """For each moment at which every rank took a sample, earliest first, the weights that differed."""
    differing = {}
    for turn in sorted(set.intersection(*map(set, ranks))):
        samples = [rank[turn] for rank in ranks]
        shared = [name for name in samples[0] if all(name in sample for sample in samples)]
        differing[turn] = [name for name in shared if _differ([sample[name].norm for sample in samples])]
    return differing


def _is_borne_out(name: Name, ranks: list[Evidence], still_differ: set[Name]) -> bool:
    norms = [each.norms[name] for evidence in ranks for each in evidence.suspicions if name in each.norms]
    if len(norms) < len(ranks):  # not every rank suspects it
        return name in still_differ
    # A parameter that began unequal, outside every wrapper, is each rank's own on purpose.
    return _differ([each.last for each in norms]) and not _differ([each.first for each in norms])


def _differ(values: list[float]) -> bool:
    if all(map(math.isnan, values)):
        return False
    return not all(math.isclose(value, values[0], rel_tol=1e-6) for value in values)
