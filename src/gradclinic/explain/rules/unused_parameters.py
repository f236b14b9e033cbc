"""DDP waited for a gradient that never came.

DDP averages once every parameter has a gradient. If backward misses one, the next forward raises, or the
other ranks wait for ever. The cause is the line whose result was dropped, if one ran.

```python
def example(rank):
    layers = nn.ModuleDict({"used": nn.Linear(2, 2), "idle": nn.Linear(2, 2)})
    layers.forward = layers["used"].forward
    ddp = DistributedDataParallel(layers)
    for _ in range(2):
        ddp(torch.ones(2)).sum().backward()
```

Fix: use the result in the loss, freeze or remove the layer before wrapping, or pass
`find_unused_parameters=True`.
"""

from dataclasses import replace

from gradclinic.explain.findings import Finding, message_of
from gradclinic.explain.group.logs import Group
from gradclinic.explain.record import sites
from gradclinic.explain.record.reducer import Shortfall
from gradclinic.explain.rules._rule import Rule
from gradclinic.explain.wording import Spans, named_ranks, quoted, span


class UnusedParameters(Rule):
    kind = "unused_parameters"
    lesson = "04_how_ddp_syncs"

    def explain_error(self, error: BaseException) -> Finding | None:
        if "Expected to have finished reduction" not in message_of(error):
            return None
        raised_at = sites.raised_at(error.__traceback__)
        failure = span("failure", raised_at, "the next forward finds the reduction unfinished")
        reducer = self.recorder.ddp.last_called
        shortfall = reducer.shortfall() if reducer else None
        if shortfall is None:
            message = "some parameters got no gradient, and it cannot be told which"
            return self.finding(message, "Record from the first forward pass on.", failure)
        return self._explain(shortfall, failure)

    @classmethod
    def explain_group(cls, group: Group) -> Finding | None:
        """A rank whose reduction never finished goes on alone, and leaves the others waiting in theirs."""
        if not group.ranks_behind or not (
            group.met_wrong_partner or group.waited or group.crashed_out_of_step
        ):
            return None
        rank, shortfall = next(iter(group.ranks_behind.items()))
        return replace(cls._explain(shortfall, ()), ranks=(rank,))

    @classmethod
    def in_group(cls, finding: Finding, group: Group) -> Finding:
        if 0 < len(group.ranks_behind) < len(group.logs):
            return replace(finding, message=f"on {named_ranks(list(group.ranks_behind))}, {finding.message}")
        return finding

    @classmethod
    def _explain(cls, shortfall: Shortfall, failure: Spans) -> Finding:
        if shortfall.used_since_forward:
            spans = span("cause", shortfall.last_use, "computed here, but the result does not reach the loss")
        else:
            spans = span("related", shortfall.forward, "this forward built no graph with them")
        spans += span("related", shortfall.backward, "this backward never reached them")
        message = f"{quoted(shortfall.names)} got no gradient, so DDP's reduction never finished"
        return cls.finding(message, _fix(shortfall), spans + failure, shortfall.names)


def _fix(shortfall: Shortfall) -> str:
    if shortfall.static:
        return (
            "With `static_graph=True` every iteration must use the same parameters. Drop it, or keep to them."
        )
    if shortfall.used_since_forward:
        fix = "Use that result in the loss, or freeze or remove the layer before wrapping."
    elif shortfall.ever_used:
        fix = "Run them in every forward on every rank; an empty selection counts."
    else:
        fix = "Remove them, or freeze them before wrapping: DDP waits for all that required grad then."
    if not shortfall.finds_unused:
        fix += " If they are meant to be idle at times, pass `find_unused_parameters=True`."
    return fix
