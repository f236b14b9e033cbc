"""Inside one rank: post what DDP does as it happens. The process is thrown away, so nothing is unpatched."""

import functools
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradclinic import _torch
from gradclinic._frames import is_users
from gradclinic.graph.names import name_outputs
from gradclinic.graph.nodes import walk
from gradclinic.ranks import post
from gradclinic.ranks.fingerprint import fingerprint

STEP = "optimizer step"
_START = "DDP starts: every rank gets rank 0's weights"
_ORDER = "broadcast of the new bucket order"


@dataclass(frozen=True)
class Event:
    """One thing that a rank did.

    `kind` is call, ready, again (a second mark), local (a gradient that DDP ignores), waiting,
    collective, error or weights.
    """

    kind: str
    text: str
    aside: str = ""
    how: str = ""
    match: Any = (
        None  # what must be equal on every rank: a collective's op and size, or digests of the weights
    )


@dataclass
class _Reducer:
    """Follows the state of one DDP's reducer, which torch keeps in C++."""

    ddp: DistributedDataParallel
    names: dict[Any, str]
    buckets: list[list[str]] = field(default_factory=list)
    listening: bool = False  # from a forward that syncs, until the reduction finishes
    why_not: str = "no DDP forward came first"
    unused: list[str] = field(default_factory=list)
    ready: set[str] = field(default_factory=set)
    sent: int = 0

    def mark(self, name: str, how: str = "") -> None:
        number, bucket = next(entry for entry in enumerate(self.buckets) if name in entry[1])
        kind = "again" if name in self.ready else "ready"
        self.ready.add(name)
        filled = "".join("■" if each in self.ready else "□" for each in bucket)
        post(Event(kind, name, f"bucket {number} {filled}", how))


class _Recorder:
    def __init__(self) -> None:
        self.reducers: list[_Reducer] = []
        self.nodes: list[Any] = []  # a node's hooks last only while its Python object does
        self.marking: _Reducer | None = None
        self.purpose = ""
        self.backwards = 0

    def install(self) -> None:
        _wrap(DistributedDataParallel, "__init__", self.construct)
        _wrap(DistributedDataParallel, "forward", self.forward)
        _wrap(DistributedDataParallel, _torch.DDP_PRE_FORWARD, self.labelled(_ORDER))
        _wrap(DistributedDataParallel, _torch.DDP_SYNC_BUFFERS, self.labelled("broadcast of the buffers"))
        _wrap(torch.autograd, "backward", self.backward)
        register_optimizer_step_post_hook(lambda *_: post(Event("call", STEP, _users_line())))

    def labelled(self, purpose: str) -> Callable[..., Any]:
        def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            outer, self.purpose = self.purpose, self.purpose if self.purpose == _START else purpose
            try:
                return original(*args, **kwargs)
            finally:
                self.purpose = outer

        return call

    def construct(self, original: Callable[..., Any], ddp: Any, *args: Any, **kwargs: Any) -> None:
        self.labelled(_START)(original, ddp, *args, **kwargs)
        prefix = f"DDP {len(self.reducers) + 1}: " if self.reducers else ""
        names = {parameter: prefix + name for name, parameter in ddp.module.named_parameters()}
        self.reducers.append(reducer := _Reducer(ddp, names))
        for parameter, name in names.items():
            if parameter.requires_grad:
                self.nodes.append(torch.autograd.graph.get_gradient_edge(parameter).node)
                self.nodes[-1].register_prehook(functools.partial(self.gradient, reducer, name))

    def forward(self, original: Callable[..., Any], ddp: Any, *args: Any, **kwargs: Any) -> Any:
        reducer = next(reducer for reducer in self.reducers if reducer.ddp is ddp)
        syncs, tracked = _torch.ddp_will_sync(ddp), torch.is_grad_enabled()
        manner = " under no_grad" if not tracked else "" if syncs else " under no_sync"
        post(Event("call", f"forward{manner}", _users_line()))
        output = original(ddp, *args, **kwargs)
        if syncs and tracked:
            names = reducer.names
            reducer.buckets = [[names[each] for each in bucket] for bucket in _torch.ddp_buckets(ddp)]
            reducer.listening, reducer.ready, reducer.sent = True, set(), 0
            if ddp.find_unused_parameters and not ddp.static_graph:
                nodes = walk(named.tensor.grad_fn for named in name_outputs(output))
                used = {names.get(getattr(node, "variable", None)) for node in nodes}
                reducer.unused = [name for bucket in reducer.buckets for name in bucket if name not in used]
        elif tracked:
            reducer.why_not = "no_sync"
        return output

    def backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        nested = self.backwards > 0
        post(Event("call", "↳ nested backward", "") if nested else Event("call", "backward", _users_line()))
        unfinished = [reducer for reducer in self.reducers if reducer.sent < len(reducer.buckets)]
        self.backwards += 1
        try:
            original(*args, **kwargs)
        finally:
            self.backwards -= 1
        for reducer in unfinished:
            missing = [name for bucket in reducer.buckets for name in bucket if name not in reducer.ready]
            if reducer.sent == len(reducer.buckets):
                reducer.listening, reducer.why_not = False, "the reduction is over"
            elif reducer.ready and not nested:
                post(Event("waiting", f"backward ended; DDP still waits for {', '.join(missing)}"))

    def gradient(self, reducer: _Reducer, name: str, _: Any) -> None:
        """Runs just before the reducer's own hook on the same node."""
        self.marking = reducer
        if not reducer.listening:
            post(Event("local", name, reducer.why_not))
            return
        while reducer.unused:
            reducer.mark(reducer.unused.pop(0), ", as unused")
        reducer.mark(name)

    def collective(self, op: str, tensors: list[torch.Tensor]) -> None:
        match = (op, [(tensor.numel(), str(tensor.dtype)) for tensor in tensors])
        reducer = self.marking if self.backwards and op == "all-reduce" else None
        aside = ""
        if self.purpose:
            text = "all-reduce for join()" if (self.purpose, op) == (_ORDER, "all-reduce") else self.purpose
        elif reducer and reducer.listening and not tensors[0].is_floating_point():
            text = "all-reduce of which parameters were used"
        elif reducer and reducer.listening and reducer.sent < len(reducer.buckets):
            text = f"all-reduce of bucket {reducer.sent}"
            reducer.sent += 1
        else:
            text, aside = op, _users_line()
        post(Event("collective", text, aside, match=match))

    def weights(self) -> dict[str, dict[str, str]]:
        """A digest of each weight, and of each gradient."""
        named = {name: parameter for reducer in self.reducers for parameter, name in reducer.names.items()}
        return {
            "weights": {name: fingerprint(parameter) for name, parameter in named.items()},
            "gradients": {name: fingerprint(parameter.grad) for name, parameter in named.items()},
        }


def record_rank(function: Callable[[int], Any], rank: int) -> None:
    """Join the group and call `function(rank)`, posting an `Event` for all that it does."""
    dist.init_process_group("gloo")
    recorder = _Recorder()
    recorder.install()
    with _torch.watch_collectives(recorder.collective):
        function(rank)
    post(Event("weights", "", match=recorder.weights()))


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _users_line() -> str:
    text = next((f.line or "" for f in reversed(traceback.extract_stack()) if is_users(f.filename)), "")
    return text if len(text) <= 48 else f"{text[:47]}…"
