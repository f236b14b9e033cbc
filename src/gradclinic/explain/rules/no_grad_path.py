"""The loss has no graph, or its graph misses the tensor that was asked about.

Somewhere between the parameters and the loss, a tensor that had a graph gave one that has none. The cause is
the line that cut the graph, froze the weights or switched gradients off.

```python
def example():
    scores = torch.ones(2, requires_grad=True).exp()
    loss = torch.tensor(scores.sum().item())
    loss.backward()
```

Fix: stay with the original tensors and torch's own operations, with gradients on, all the way to the loss.
"""

from torch import Tensor

from gradclinic.explain.findings import Finding
from gradclinic.explain.record.backward import node_of
from gradclinic.explain.record.cuts import Cut, Reason
from gradclinic.explain.record.effects import Effect
from gradclinic.explain.record.events import Backward, Call, Op
from gradclinic.explain.record.nodes import origin_of
from gradclinic.explain.record.recorder import Recorder
from gradclinic.explain.rules._rule import Rule
from gradclinic.explain.wording import Spans, span
from gradclinic.graph.nodes import walk

_STAY_IN_TORCH = "Stay with the original tensors and torch's own operations; `torch.stack` joins several."

# For each reason: what happened on the line, with {} for the call, and the fix.
_WORDS = {
    Reason.CHECKPOINT: (
        "no argument of this reentrant checkpoint requires grad",
        "Pass `use_reentrant=False`.",
    ),
    Reason.FUNCTION: (
        "no argument of this custom Function requires grad",
        "Pass the tensors that need gradients to `apply` as arguments of their own.",
    ),
    Reason.REBUILT: ("{} keeps the numbers and drops the graph", _STAY_IN_TORCH),
    Reason.DISCRETE: (
        "{} has no gradient",
        "Compute the loss from the scores themselves, or from a smooth stand-in such as softmax.",
    ),
    Reason.GRADIENT: (
        "the gradients computed here have no graph of their own",
        "Get them from `torch.autograd.grad(..., create_graph=True)`.",
    ),
    Reason.SWITCHED_OFF: (
        "gradients were switched off here",
        "Have gradients back on before the forward pass that this loss comes from.",
    ),
    Reason.DETACHED: ("{} cut the graph here", "Keep the tensor attached on its way to the loss."),
    Reason.FROZEN: (
        "`requires_grad` was switched off here",
        "Call `requires_grad_(True)` on what should be trained.",
    ),
    Reason.LEFT_TORCH: ("the value left torch here", _STAY_IN_TORCH),
    Reason.NEVER_HAD_ONE: (
        "made here by {}, without `requires_grad`",
        "Build the loss from tensors that require grad; call `requires_grad_()` before the forward pass.",
    ),
}
_NO_CALL_TO_QUOTE = {"": "leaving torch", ".data =": "assigning to `.data`"}


class NoGradPath(Rule):
    kind = "no_grad_path"
    lesson = "01_the_graph"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._thawed: tuple[int, Op] | None = None  # the id of the latest tensor to be given `requires_grad`

    def before_change(self, call: Call) -> None:
        if call.effect is Effect.SET_REQUIRES_GRAD and not call.inputs[0].requires_grad:
            self._thawed = (id(call.inputs[0]), call.op)

    def explain_backward(self, backward: Backward, error: RuntimeError) -> Finding | None:
        if "not have been used in the graph" in str(error):
            return self._unreached(backward)
        if "does not have a grad_fn" in str(error):
            return self._cut_off(backward, backward.outputs, "the loss has no graph")
        if "does not require grad" in str(error):
            return self._cut_off(
                backward, backward.inputs, "a tensor whose gradient is asked for requires none"
            )
        return None

    def _cut_off(self, backward: Backward, suspects: tuple[object, ...], message: str) -> Finding:
        bare = next(each for each in suspects if isinstance(each, Tensor) and not each.requires_grad)
        cuts = self.recorder.cuts.of(bare)
        # The reasons after FROZEN mean only that no graph was seen, so they count for want of a real cut.
        cuts = tuple(cut for cut in cuts if cut.reason <= Reason.FROZEN) or cuts
        failure = span("failure", backward.run.op.site, "a graph is needed here")
        if not cuts or (cuts[0].reason is Reason.NEVER_HAD_ONE and len(cuts) > 2):
            message += ", and no cut was seen: it never had one, or lost it before recording began"
            return self.finding(message, _WORDS[Reason.NEVER_HAD_ONE][1], failure)

        first = cuts[0]
        if first.reason is Reason.LEFT_TORCH:
            cuts = (first,)
        if len({cut.site and cut.site.place for cut in cuts}) > 1:
            message += ": more than one path into it is cut, and some of the cuts may be meant"
            spans = _cause(first) + _cause(cuts[1])
        else:
            spans = _cause(first) + _effect(first)
        if first.site is None:
            frozen = first.reason is Reason.FROZEN
            what = "the parameters were frozen" if frozen else "gradients were switched off"
            message += f"; {what} before recording began, or inside a library"
        return self.finding(message, _WORDS[first.reason][1], spans + failure)

    def _unreached(self, backward: Backward) -> Finding:
        """`autograd.grad` was asked about a tensor that the output was not computed from."""
        asked = [tensor for tensor in backward.inputs if isinstance(tensor, Tensor)]
        unused = [t.grad_fn for t in asked if t.grad_fn is not None and t.grad_fn not in backward.users]
        ops = filter(None, (origin_of(node).op for node in walk([node_of(backward.outputs[0])])))
        forward_began = min((op.tick for op in ops), default=None)
        spans: Spans = ()
        if unused and (maker := origin_of(unused[0]).op):
            spans = span("cause", maker.site, f"`{maker.name}` makes a new tensor, which was never used")
        elif self._thawed and forward_began is not None:
            identity, op = self._thawed
            if identity in map(id, asked) and op.tick > forward_began:
                spans = span("cause", op.site, "`requires_grad` is switched on here, after the forward pass")
        spans += span("failure", backward.run.op.site, "asked for here")
        message = "the output was not computed from a tensor whose gradient is asked for"
        fix = "Ask about the very tensor that went into the forward pass; it must require grad beforehand."
        return self.finding(message, fix, spans)


def _cause(cut: Cut) -> Spans:
    call = _NO_CALL_TO_QUOTE.get(cut.name, f"`{cut.name}`")
    return span("cause", cut.site, _WORDS[cut.reason][0].format(call))


def _effect(cut: Cut) -> Spans:
    """The line where the cut took effect, if that is another line than its own."""
    if cut.effect_site is None or (cut.site and cut.site.place == cut.effect_site.place):
        return ()
    if cut.reason is Reason.REBUILT:
        label = "a new tensor is made here"
    else:
        label = "called here" if cut.by_decorator else "so this ran without a graph"
    return span("cause" if cut.site else "related", cut.effect_site, label)
