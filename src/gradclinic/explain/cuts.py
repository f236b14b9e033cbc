"""no_grad_path: where the way from the parameters to the loss was cut.

When a call takes a tensor with a graph and returns one without, the result is marked with that line. Marks
pass from arguments to results. A loss with no graph thus carries the cuts on its own path, and no others.
"""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradclinic import _torch
from gradclinic._frames import is_users
from gradclinic.explain import sites
from gradclinic.explain.history import node_of, users_of
from gradclinic.explain.recorder import Family, Recorder
from gradclinic.explain.records import Backward, Call, Op, origin_of, storage_of
from gradclinic.explain.report import Finding, Span, span
from gradclinic.explain.sites import Site
from gradclinic.graph.nodes import walk

# reason: (what happened on the line, the fix). Where paths were cut in several ways, the earlier reason
# is the likelier mistake. The last two mean only that there never was a graph.
_REASONS = {
    "checkpoint": (
        "no argument of this reentrant checkpoint requires grad",
        "Pass `use_reentrant=False`.",
    ),
    "function": (
        "no argument of this custom Function requires grad",
        "Pass the tensors that need gradients to `apply` as arguments of their own.",
    ),
    "rebuilt": (
        "{} keeps the numbers and drops the graph",
        "Stay with the original tensors and torch's own operations; `torch.stack` joins several.",
    ),
    "discrete": (
        "{} has no gradient",
        "Compute the loss from the scores themselves, or from a smooth stand-in such as softmax.",
    ),
    "gradient": (
        "the gradients computed here have no graph of their own",
        "Get them from `torch.autograd.grad(..., create_graph=True)`.",
    ),
    "off": (
        "gradients were switched off here",
        "Have gradients back on before the forward pass that this loss comes from.",
    ),
    "detached": ("{} cut the graph here", "Keep the tensor attached on its way to the loss."),
    "frozen": (
        "`requires_grad` was switched off here",
        "Call `requires_grad_(True)` on what should be trained.",
    ),
    "outside": (
        "the value left torch here",
        "Stay with the original tensors and torch's own operations; `torch.stack` joins several.",
    ),
    "made": (
        "made here by {}, without `requires_grad`",
        "Build the loss from tensors that require grad; call `requires_grad_()` before the forward pass.",
    ),
}
_RANK = {reason: rank for rank, reason in enumerate(_REASONS)}
_ESCAPES = ("item", "tolist", "numpy", "__array__", "__float__")
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor", "scalar_tensor")


class Cut(NamedTuple):
    reason: str
    site: Site | None
    name: str = ""
    also: tuple[Site | None, str] = (None, "")  # a second line that belongs to the same cause


class Cuts(Family):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._marks: dict[int, tuple[weakref.ref[Tensor], tuple[Cut, ...]]] = {}
        self._switches: deque[Cut | None] = deque(maxlen=32)  # the open changes of grad mode
        self._escape: Cut | None = None  # the latest value to leave torch since the last backward
        self._last_backward: Site | None = None
        self._inference: Cut | None = None
        self._thawed: tuple[int, Op] | None = None  # the id of the latest tensor to be given `requires_grad`
        recorder.undo.callback(self._marks.clear)
        recorder.wrap(torch.inference_mode, "__enter__", self._enter_inference)
        recorder.wrap(*_torch.MAKE_PARAMETER, self._make_parameter)
        recorder.wrap(torch.utils, "swap_tensors", self._swap_tensors)

    def _enter_inference(self, enter: Callable[..., None], context: Any) -> None:
        self._inference = self.recorder.safely(_switched_off, sys._getframe(1))
        return enter(context)

    def _make_parameter(self, make: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        parameter = make(*args, **kwargs)
        self.recorder.safely(self._note_if_frozen, parameter)
        return parameter

    def _note_if_frozen(self, parameter: Tensor) -> None:
        if not parameter.requires_grad:
            self._mark(parameter, (Cut("frozen", sites.here()),))

    def _swap_tensors(self, swap: Callable[..., None], t1: Tensor, t2: Tensor) -> None:
        # torch refuses to swap a tensor that is weakly referenced.
        self._mark(t1, ())
        self._mark(t2, ())
        return swap(t1, t2)

    def before_change(self, call: Call) -> None:
        if call.name == _torch.SET_GRAD_ENABLED and call.args[0] != torch.is_grad_enabled():
            self._switch(call)
        elif call.name == "detach_" and call.args[0].requires_grad:
            self._mark(call.args[0], (Cut("detached", call.op.site, "`detach_`"),))
        elif call.name in ("requires_grad_", ".requires_grad ="):
            # The flag is about to flip, or else the mark will never be read.
            if call.args[0].requires_grad:
                self._mark(call.args[0], (Cut("frozen", call.op.site),))
            else:
                self._thawed = (id(call.args[0]), call.op)

    def _switch(self, call: Call) -> None:
        frame: Any = call.frame
        while frame is not None and not is_users(frame.f_code.co_filename):
            if frame.f_code.co_name == "__exit__":
                if self._switches:
                    self._switches.pop()
                return
            frame = frame.f_back
        self._switches.append(None if call.args[0] else _switched_off(call.frame))

    def after_call(self, call: Call) -> None:
        if call.name in _ESCAPES:
            self._note_escape(call)
        elif call.name == ".data =":
            if call.args[1].requires_grad and not call.args[0].requires_grad:
                self._mark(call.args[0], (Cut("detached", call.op.site, "assigning to `.data`"),))
        elif call.name in ("requires_grad_", "detach_"):
            pass  # marked before the call, when it could still be told whether there was anything to cut
        elif bare := [output for output in call.outputs if not output.requires_grad]:
            cuts = self._cuts_after(call)
            for output in bare:
                # A weight that is updated in place, as by a moving average, stays what it was.
                if not isinstance(output, nn.Parameter):
                    self._mark(output, cuts)

    def _cuts_after(self, call: Call) -> tuple[Cut, ...]:
        name, inputs = call.name, call.inputs
        if name == ".grad":
            return (Cut("gradient", self._last_backward),)
        if name.endswith("_like") or name.startswith("new_"):
            inputs = inputs[1:]  # the first lends only its shape or type
        elif name.endswith("_as") or name == "to":
            inputs = inputs[:1]
        tracked = any(tensor.requires_grad for tensor in inputs)
        inherited = _likeliest([cut for tensor in inputs for cut in self._cuts_of(tensor)])
        if len(inherited) > 1:  # labels, indices and masks need no graph, if the numbers lost theirs
            numbers = _likeliest([cut for t in inputs if t.is_floating_point() for cut in self._cuts_of(t)])
            inherited = numbers if numbers and _RANK[numbers[0].reason] < _RANK["frozen"] else inherited
        if call.custom and not tracked and torch.is_grad_enabled():
            if any(cut.reason == "off" for output in call.outputs for cut in self._cuts_of(output)):
                own = Cut("checkpoint" if name == "checkpoint" else "function", call.op.site)
                return inherited if inherited and inherited[0].reason == "off" else (own,)
        elif not inputs:
            if name in _FROM_DATA and self._escape and self._escape.site:
                return (
                    self._escape._replace(reason="rebuilt", also=(call.op.site, "a new tensor is made here")),
                )
            return (Cut("made", call.op.site, f"`{name}`"),)
        if not tracked:
            return inherited
        if name in ("detach", ".data"):
            return (Cut("detached", call.op.site, f"`{name}`"),)
        if not torch.is_grad_enabled():
            switch = self._inference if torch.is_inference_mode_enabled() else (self._switches or [None])[-1]
            switch = switch or Cut("off", None)
            earlier = [cut for cut in inherited if cut[:2] == switch[:2]]
            ran = switch.also if switch.also[0] else (call.op.site, "so this ran without a graph")
            return (earlier[0] if earlier else switch._replace(also=ran),)
        return (
            Cut("rebuilt" if name in (*_FROM_DATA, "Variable") else "discrete", call.op.site, f"`{name}`"),
        )

    def _note_escape(self, call: Call) -> None:
        tensor = call.args[0]
        if not tensor.is_floating_point() and tensor.numel() == 1:
            return  # a count or a condition
        cuts = [cut for cut in self._cuts_of(tensor) if _RANK[cut.reason] < _RANK["frozen"]]
        node = _torch.view_base(tensor).grad_fn
        if node is not None and origin_of(node).freed_by is None:
            self._escape = Cut("outside", call.op.site, f"`{call.name.strip('_')}`")
        elif cuts and cuts[0].reason != "gradient":
            self._escape = Cut("outside", cuts[0].site, cuts[0].name or "leaving torch")

    def _cuts_of(self, tensor: Tensor) -> tuple[Cut, ...]:
        if tensor.requires_grad:
            return ()
        if mark := self._marks.get(id(tensor)):
            return mark[1]
        if isinstance(tensor, nn.Parameter):
            return (Cut("frozen", None),)
        # `from_numpy` and `FloatTensor` make tensors unseen. Only the first surely came from an array.
        if self._escape and tensor.is_floating_point() and (storage := storage_of(tensor)) is not None:
            return (self._escape if storage.resizable() else self._escape._replace(reason="rebuilt"),)
        return ()

    def _mark(self, tensor: Tensor, cuts: tuple[Cut, ...]) -> None:
        marks, key = self._marks, id(tensor)
        if cuts:
            marks[key] = (weakref.ref(tensor, lambda _: marks.pop(key, None)), cuts)
        else:
            marks.pop(key, None)

    def after_backward(self, backward: Backward) -> None:
        if backward.run.accumulates and not backward.run.nested:
            self._escape, self._last_backward = None, backward.run.op.site
        for gradient in backward.gradients:
            self._mark(gradient, (Cut("gradient", backward.run.op.site),))

    def diagnose(self, error: BaseException, during: Call | Backward | None) -> Finding | None:
        if not isinstance(during, Backward):
            return None
        if "not have been used in the graph" in str(error):
            return _unreached(during, self._thawed)
        if "does not require grad" not in str(error):
            return None
        of_loss = "does not have a grad_fn" in str(error)
        suspects = during.outputs if of_loss else during.inputs
        bare = next(t for t in suspects if isinstance(t, Tensor) and not t.requires_grad)
        cuts = self._cuts_of(bare)
        cuts = tuple(cut for cut in cuts if _RANK[cut.reason] <= _RANK["frozen"]) or cuts
        if cuts and cuts[0].reason == "outside":
            cuts = cuts[:1]
        message = "the loss has no graph" if of_loss else "a tensor whose gradient is asked for requires none"
        failure = span("failure", during.run.op.site, "a graph is needed here")
        if not cuts or (cuts[0].reason == "made" and len(cuts) > 2):
            message += ", and no cut was seen: it never had one, or lost it before recording began"
            return Finding("no_grad_path", message, _REASONS["made"][1], failure)
        first = cuts[0]
        spans = sum((span("cause", c.site, _REASONS[c.reason][0].format(c.name)) for c in cuts[:2]), ())
        if len({cut.site and cut.site.place for cut in cuts}) > 1:
            message += ": more than one path into it is cut, and some of the cuts may be meant"
        elif first.also[0] and first.also[0].place != (first.site and first.site.place):
            spans = spans[:1] + span("cause" if first.site else "related", *first.also)
        if first.site is None:
            lost = "the parameters were frozen" if first.reason == "frozen" else "gradients were switched off"
            message += f"; {lost} before recording began, or inside a library"
        return Finding("no_grad_path", message, _REASONS[first.reason][1], spans + failure)


def _likeliest(cuts: list[Cut]) -> tuple[Cut, ...]:
    """At most three cuts, one to a line, so that a long chain of calls carries no more than a short one."""
    if len(cuts) > 1:
        cuts = list(
            {cut.site or cut.reason: cut for cut in sorted(cuts, key=lambda c: -_RANK[c.reason])}.values()
        )
        cuts.sort(key=lambda cut: _RANK[cut.reason])
    return tuple(cuts[:3])


def _switched_off(frame: Any) -> Cut:
    """The line that is switching gradients off. For a decorator that is its own line, then the call's."""
    site = sites.here(frame)
    while frame is not None and not is_users(frame.f_code.co_filename):
        code = _torch.decorated_code(frame)
        if code is not None and is_users(code.co_filename):
            return Cut(
                "off", Site(code.co_filename, code.co_firstlineno, code.co_name), also=(site, "called here")
            )
        frame = frame.f_back
    return Cut("off", site)


def _unreached(backward: Backward, thawed: tuple[int, Op] | None) -> Finding:
    """autograd.grad was asked about a tensor that the output was not computed from."""
    asked = [tensor for tensor in backward.inputs if isinstance(tensor, Tensor)]
    reached = users_of(backward.nodes)
    strays = [origin_of(t.grad_fn).op for t in asked if t.grad_fn is not None and t.grad_fn not in reached]
    root = node_of(backward.outputs[0])
    oldest = min((op.tick for node in walk([root]) if (op := origin_of(node).op)), default=None)
    spans: tuple[Span, ...] = ()
    if strays and strays[0]:
        spans = span("cause", strays[0].site, f"`{strays[0].name}` makes a new tensor, which was never used")
    elif thawed and oldest is not None and thawed[0] in map(id, asked) and thawed[1].tick > oldest:
        spans = span("cause", thawed[1].site, "`requires_grad` is switched on here, after the forward pass")
    spans += span("failure", backward.run.op.site, "asked for here")
    message = "the output was not computed from a tensor whose gradient is asked for"
    fix = "Ask about the very tensor that went into the forward pass; it must require grad before that pass."
    return Finding("no_grad_path", message, fix, spans)
