"""ready_twice and unused_parameters: follow DDP's reducer, and say who marked each parameter.

A forward with gradients on, outside `no_sync`, arms the reducer. A backward marks each parameter that it
reaches as ready. Once all are marked the gradients are averaged, and the reducer rests until it is armed.
"""

import gc
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradclinic import _torch
from gradclinic.explain import sites
from gradclinic.explain.collectives import Collectives
from gradclinic.explain.history import users_of
from gradclinic.explain.recorder import Family, Recorder
from gradclinic.explain.records import Backward, Call, Op, Pass, origin_of
from gradclinic.explain.report import Finding, Span, quoted, span
from gradclinic.explain.sites import Site
from gradclinic.graph.nodes import walk

GRADIENT_AVERAGE = "DDP's gradient all-reduce"


class Unfinished(NamedTuple):
    """Sent when a backward leaves a reduction waiting for parameters, and with None when they arrive."""

    reducer: int
    finding: Finding | None


class Forward(NamedTuple):
    op: Op
    ended: int  # the ops whose ticks lie between the two ran inside it
    synced: bool


class Mark(NamedTuple):
    """A parameter was marked ready: by a pass that came to it through `uses`, or, with no pass, as unused."""

    run: Pass | None
    uses: tuple[Op, ...] = ()


@dataclass
class Reducer:
    """What one DDP wrapper's reducer knows."""

    index: int
    group: Any
    names: dict[int, str]  # of the parameters that it averages, by id
    static: bool
    finds_unused: bool
    shared: bool  # with at least one other rank
    forwards: deque[Forward] = field(default_factory=lambda: deque(maxlen=64))
    armed: Op | None = None
    started: Site | None = None  # the backward that began the reduction
    marks: dict[int, list[Mark]] = field(default_factory=dict)
    idle: set[int] = field(default_factory=set)  # a static graph does without these
    last_use: dict[int, Op] = field(default_factory=dict)
    reductions: int = 0
    rebuilt: bool = False
    unfinished: bool = False

    @property
    def missing(self) -> list[int]:
        """The parameters that the reduction still waits for."""
        return [key for key in self.names if key not in self.marks and key not in self.idle]

    def forward_of(self, op: Op) -> Forward | None:
        return next((f for f in self.forwards if f.op.tick < op.tick < f.ended), None)


class Ddp(Family):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        # By the module inside, whose training goes on unaveraged if the wrapper is dropped.
        self.reducers: weakref.WeakKeyDictionary[nn.Module, Reducer] = weakref.WeakKeyDictionary()
        self.collectives = Collectives(recorder)
        self._count = 0
        self.backward_site: Site | None = None
        self._entered: Reducer | None = None
        recorder.wrap(DistributedDataParallel, "__init__", self._construct)
        recorder.wrap(DistributedDataParallel, "forward", self._forward)
        for ddp in gc.get_objects() if dist.is_initialized() else ():
            if issubclass(type(ddp), DistributedDataParallel) and hasattr(ddp, "reducer"):
                recorder.safely(self._adopt, ddp)

    # What `Drift` adds to.

    def armed(self, module: nn.Module, reducer: Reducer) -> None: ...

    def averaged(self, reducer: Reducer) -> None: ...

    def reached(self, run: Pass, leaves: dict[Any, list[Op]]) -> None: ...

    # Forward.

    def _construct(self, construct: Callable[..., None], ddp: Any, *args: Any, **kwargs: Any) -> None:
        self.recorder.safely(self._note_construction, *args, *kwargs.values())
        construct(ddp, *args, **kwargs)
        self.recorder.safely(self._adopt, ddp)

    def _note_construction(self, *arguments: Any) -> None:
        module = next(a for a in arguments if isinstance(a, nn.Module))
        group = next((a for a in arguments if isinstance(a, dist.ProcessGroup)), dist.group.WORLD)
        sizes = tuple(
            p.numel() for p in module.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)
        )
        # A device mesh or ignored parameters put the comparison out of reach.
        if group is not None and _torch.ddp_is_plain(module, arguments):
            self.collectives.note(group, "DDP's check of the model", ("construct", sizes), sites.here())

    def _adopt(self, ddp: Any) -> None:
        named = ddp.module.named_parameters()
        names = {id(p): name for name, p in named if p.requires_grad and name not in ddp.parameters_to_ignore}
        finds_unused = ddp.find_unused_parameters and not ddp.static_graph
        group, shared = weakref.ref(ddp.process_group), ddp.process_group.size() > 1
        self.reducers[ddp.module] = Reducer(self._count, group, names, ddp.static_graph, finds_unused, shared)
        self._count += 1

    def _forward(self, forward: Callable[..., Any], ddp: Any, *args: Any, **kwargs: Any) -> Any:
        op = self.recorder.safely(self._before_forward, ddp)
        output = forward(ddp, *args, **kwargs)
        if op is not None:
            self.recorder.safely(self._after_forward, ddp, op, output)
        return output

    def _before_forward(self, ddp: Any) -> Op | None:
        reducer = self._entered = self.reducers.get(ddp.module)
        if reducer is None:
            return None
        op = self.recorder.now("forward")
        reducer.static = ddp.static_graph
        if torch.is_grad_enabled() and reducer.reductions and not (reducer.rebuilt or reducer.finds_unused):
            reducer.rebuilt = True
            self.collectives.note(reducer.group(), "DDP's bucket broadcast", ("rebuild",), op.site)
        return op

    def _after_forward(self, ddp: Any, op: Op, output: Any) -> None:
        reducer = self.reducers[ddp.module]
        if not torch.is_grad_enabled():
            return
        reducer.forwards.append(Forward(op, self.recorder.now("").tick, ddp.require_backward_grad_sync))
        if ddp.require_backward_grad_sync:
            reducer.armed, reducer.started, reducer.marks = op, None, {}
            if reducer.finds_unused:
                nodes = walk(tensor.grad_fn for tensor in _torch.ddp_outputs(output))
                used = {id(node.variable) for node in nodes if type(node) is _torch.Accumulator}
                reducer.marks = {key: [Mark(None)] for key in reducer.names if key not in used}
            self.armed(ddp.module, reducer)

    def after_call(self, call: Call) -> None:
        for reducer in self.reducers.values() if call.nodes and self._count else ():
            reducer.last_use |= {id(t): call.op for t in call.inputs if id(t) in reducer.names}

    # Backward.

    def before_backward(self, backward: Backward) -> None:
        run = backward.run
        if not self._count:
            return
        if not run.nested:
            self.backward_site = run.op.site
        users = users_of(backward.nodes)
        leaves = {
            node.variable: [op for user in users[node] if (op := origin_of(user).op)]
            for node in backward.nodes
            if type(node) is _torch.Accumulator
        }
        for reducer in self.reducers.values():
            mine = [
                leaf for leaf in leaves if id(leaf) in reducer.names and reducer.armed and run.accumulates
            ]
            if mine and not any(mark.run for marks in reducer.marks.values() for mark in marks):
                reducer.started = self.backward_site
                signature = ("gradients", len(reducer.names))
                self.collectives.note(reducer.group(), GRADIENT_AVERAGE, signature, reducer.started)
            for leaf in mine:
                reducer.marks.setdefault(id(leaf), []).append(Mark(run, tuple(leaves[leaf])))
        self.reached(run, leaves)

    def after_backward(self, backward: Backward) -> None:
        for reducer in () if backward.run.nested or not self._count else list(self.reducers.values()):
            if not any(mark.run for marks in reducer.marks.values() for mark in marks):
                continue
            if reducer.static and not reducer.reductions:
                reducer.idle = reducer.names.keys() - reducer.marks.keys()
            done = not reducer.missing
            if self.recorder.send and (reducer.unfinished or not done):
                self.recorder.send(Unfinished(reducer.index, None if done else _unused(reducer, None)))
            reducer.unfinished = not done
            if done:
                reducer.armed, reducer.marks = None, {}
                reducer.reductions += 1
                self.averaged(reducer)

    def diagnose(self, error: BaseException, during: Call | Backward | None) -> Finding | None:
        message = str(error)
        if "Expected to mark a variable ready only once" in message and isinstance(during, Backward):
            for reducer in self.reducers.values():
                if twice := {key: marks for key, marks in reducer.marks.items() if len(marks) > 1}:
                    return _ready_twice(reducer, twice, self.backward_site)
            return Finding(
                "ready_twice", "a parameter was marked ready twice, the first time unseen", _RECORD_MORE
            )
        if "Expected to have finished reduction" in message and during is None:
            return _unused(self._entered, sites.raised_at(error.__traceback__))
        return None


_RECORD_MORE = "Record from the first forward pass on."


def _ready_twice(reducer: Reducer, twice: dict[int, list[Mark]], failure: Site | None) -> Finding:
    first, second = next(iter(twice.values()))[:2]
    names = tuple(name for key, name in reducer.names.items() if key in twice)
    assert reducer.armed and second.run
    forward = reducer.armed.site
    spans: tuple[Span, ...]
    outside = [use for mark in (first, second) for use in mark.uses if not reducer.forward_of(use)]
    if first.run is None:
        why = "as unused by `find_unused_parameters`, and again when a gradient came"
        unused = span("cause", forward, "DDP finds no path to it from this output, so marks it unused")
        earlier = [f.op for f in map(reducer.forward_of, second.uses) if f and f.op != reducer.armed]
        if second.run.nested:
            spans = span("cause", second.run.op.site, "this reentrant checkpoint hides it from DDP's search")
            fix = "Pass `use_reentrant=False` to the checkpoint, or drop `find_unused_parameters=True`."
        elif outside:
            spans = span("cause", outside[0].site, "used here, outside the wrapped forward")
            fix = "Compute this term inside the wrapped `forward`, and return it."
        elif earlier:
            spans = span("cause", earlier[0].site, "this earlier forward used it, and sends the gradient")
            fix = (
                "DDP searches only the last forward. Do both in one forward call; or, if together they use "
                "every parameter, drop `find_unused_parameters=True`."
            )
        else:
            use = second.uses[0].site if second.uses else None
            spans = span("cause", use, "used here, for a result that reaches the loss but not DDP's search")
            fix = "Return everything that the loss uses from `forward`, as tensors in a tuple, list or dict."
        spans = unused + spans if not earlier or outside else spans + unused
    elif first.run.nested or second.run.nested:
        why = "each reentrant checkpoint runs a backward of its own"
        spans = ()
        for mark, ordinal in ((first, "marked"), (second, "marked again")):
            assert mark.run
            if mark.run.nested:
                spans += span("cause", mark.run.op.site, f"{ordinal} by this checkpoint's backward")
            else:
                user = next(iter([u for u in mark.uses if u in outside] or mark.uses), mark.run.op)
                spans += span("cause", user.site, f"{ordinal} through this use, outside the checkpoint")
        fix = "Pass `use_reentrant=False` to the checkpoint: its gradients then arrive in the one backward."
    else:
        why = "by two backward calls after one DDP forward"
        spans = span("origin", forward, "this forward prepares DDP for one backward")
        spans += span("cause", first.run.op.site, "marked here")
        spans += span("cause", second.run.op.site, "marked again here")
        fix = "Compute every output in one wrapped forward, add the losses and call backward once."
    if failure is not None and not (spans and (spans[-1].file, spans[-1].line) == failure.place):
        spans += span("failure", failure, "DDP raised here")
    message = f"{quoted(names)} {'were' if len(names) > 1 else 'was'} marked ready twice: {why}"
    return Finding("ready_twice", message, fix, spans, names)


def _unused(reducer: Reducer | None, failure: Site | None) -> Finding:
    spans = span("failure", failure, "the next forward finds the reduction unfinished")
    missing = reducer.missing if reducer and reducer.armed else []
    if reducer is None or reducer.armed is None or not missing:
        message = "some parameters got no gradient, and it cannot be told which"
        return Finding("unused_parameters", message, _RECORD_MORE, spans)
    names = tuple(reducer.names[key] for key in missing)
    uses = [reducer.last_use.get(key) for key in missing]
    dropped = [use for use in uses if use and use.tick > reducer.armed.tick]
    spans = span("related", reducer.started, "this backward never reached them") + spans
    if dropped:
        last = max(dropped, key=lambda use: use.tick)
        spans = span("cause", last.site, "computed here, but the result does not reach the loss") + spans
        fix = "Use that result in the loss, or freeze or remove the layer before wrapping."
    else:
        spans = span("related", reducer.armed.site, "this forward built no graph with them") + spans
        fix = (
            "Run them in every forward on every rank; an empty selection counts."
            if any(uses)
            else "Remove them, or freeze them before wrapping: DDP waits for all that required grad then."
        )
    if reducer.static:
        fix = (
            "With `static_graph=True` every iteration must use the same parameters. Drop it, or keep to them."
        )
    elif not reducer.finds_unused:
        fix += " If they are meant to be idle at times, pass `find_unused_parameters=True`."
    message = f"{quoted(names)} got no gradient, so DDP's reduction never finished"
    return Finding("unused_parameters", message, fix, spans, names)
