"""rank_divergence: weights were updated from gradients that DDP never averaged."""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradclinic.explain.ddp import Ddp, Reducer
from gradclinic.explain.names import Names
from gradclinic.explain.recorder import Call, Recorder
from gradclinic.explain.records import Op, Pass, Write, storage_of
from gradclinic.explain.report import Finding, quoted, span
from gradclinic.explain.sites import Site

# why: (the message's end, what the forward line did, the fix)
_WHY = {
    "no_sync": (
        "the last backward before the step ran under `no_sync`",
        "this forward ran under `no_sync`",
        "Run the last forward and backward before each step outside `no_sync`.",
    ),
    "bypass": (
        "the forward went round the DDP wrapper",
        "computed here, without the wrapper",
        "Call the DDP wrapper itself, not `.module` or `.forward` of the model inside, whenever you train.",
    ),
    "late": (
        "DDP averages one backward after each forward, and had already finished",
        "",
        "Compute every output in one wrapped forward, add the losses and call backward once.",
    ),
    "unknown to DDP": (
        "DDP knows only the parameters that its module had, with `requires_grad`, when it was wrapped",
        "used here",
        "Put them inside the wrapped module, or wrap again after adding or unfreezing them.",
    ),
}


class Local(NamedTuple):
    """Why a parameter's `.grad` holds a part that is this rank's alone."""

    why: str
    forward: Site | None
    backward: Site | None


@dataclass
class Weight:
    """A parameter that has had a local gradient."""

    parameter: "weakref.ref[Tensor]"
    name: tuple[int, str]  # which reducer's (-1 for none), and its name there
    first: float | None  # its norm at the start, for one that is in no wrapped module
    local: Local | None = None
    stepped: tuple[Local, Site | None] | None = None  # the first update from a local gradient
    norm: Tensor | None = None  # after the latest such update


class Evidence(NamedTuple):
    """Sent at the end, for `joined` to check against the other ranks' weights."""

    suspects: list[tuple[Finding, dict[Any, tuple[float | None, float]]]]  # each name's first and last norm
    samples: dict[tuple[int, int], dict[str, tuple[float, Site | None]]]  # by reducer and forward


class Drift(Ddp):
    """Follows gradients past the reducer. Ranks that average by hand, gradients or weights, are left alone."""

    def __init__(self, recorder: Recorder) -> None:
        self._weights: dict[int, Weight] = {}  # by the id of the parameter's storage
        self._by_hand: set[int] = set()  # storages that the user's own collectives keep in step
        self._exchanged = 0  # elements in the largest such collective since the last backward
        self._grads: dict[int, Weight] = {}
        self._samples: dict[tuple[int, int], dict[str, tuple[Tensor, Site | None, int]]] = {}
        self._backwards = 0
        super().__init__(recorder)

    def reached(self, run: Pass, leaves: dict[Any, list[Op]]) -> None:
        self._exchanged, self._grads = 0, {}
        self._backwards += 1
        reducers = [r for r in self.reducers.values() if r.group() is None or r.group().size() > 1]
        if not any(id(leaf) in reducer.names for reducer in reducers for leaf in leaves):
            return
        for leaf, uses in leaves.items():
            reducer = next((r for r in reducers if id(leaf) in r.names), None)
            if isinstance(leaf, nn.Parameter) and not (reducer and reducer.armed):
                self._weight(leaf, reducer).local = self._why(reducer, run, uses)

    def _why(self, reducer: Reducer | None, run: Pass, uses: list[Op]) -> Local:
        use = uses[0].site if uses else None
        if reducer is None:
            return Local("unknown to DDP", use, self._backward_site)
        latest = reducer.forwards[-1] if reducer.forwards else None
        forward = next(filter(None, map(reducer.forward_of, uses)), None)
        if run.nested and latest and not latest.synced:
            forward = latest  # a checkpoint ran its ops again, outside any forward
        if forward and not forward.synced:
            return Local("no_sync", forward.op.site, self._backward_site)
        if forward or (uses and uses[0].tick < reducer.averaged_at):
            return Local("late", None, self._backward_site)
        return Local(
            "bypass", use and (use.caller if use.in_forward and use.caller else use), self._backward_site
        )

    def _weight(self, parameter: Tensor, reducer: Reducer | None) -> Weight:
        key = id(storage_of(parameter))
        if key not in self._weights or self._weights[key].parameter() is not parameter:
            first = None
            if reducer:
                name = (reducer.index, reducer.names[id(parameter)])
            elif inside := [
                (r.index, n)
                for m, r in self.reducers.items()
                for n, p in m.named_parameters()
                if p is parameter
            ]:
                name = inside[0]
            else:
                name, first = (-1, ""), _norm(parameter).item()
            weights = self._weights
            reference = weakref.ref(parameter, lambda _: weights[key].stepped or weights.pop(key))
            self._weights[key] = Weight(reference, name, first)
        return self._weights[key]

    def averaged(self, reducer: Reducer) -> None:
        for weight in self._weights.values():
            if id(weight.parameter()) in reducer.names:
                weight.local = None

    def before_call(self, call: Call) -> None:
        if call.collective:
            self._exchanged = max(self._exchanged, *(t.numel() for t in call.inputs), 0)
            if not self._grads:
                pairs = [(w.parameter(), w) for w in self._weights.values()]
                self._grads = {
                    id(storage_of(p.grad)): w for p, w in pairs if p is not None and p.grad is not None
                }
        elif call.name in (".grad =", ".data =") and self._count:
            key = id(storage_of(call.args[0]))
            if call.name == ".data =":
                self.wrote(call.args[0], Write(call.op, 0, 0))
            elif key in self._weights and (call.args[1] is None or self._exchanged >= call.args[0].numel()):
                self._weights[key].local = None

    def wrote(self, tensor: Tensor, write: Write) -> None:
        if not self._count or not self._backwards:
            return
        key = id(storage_of(tensor))
        exchanged = self._exchanged >= tensor.numel() and not write.op.name.endswith(".step")
        if exchanged and key in self._grads:
            self._grads[key].local = None
        elif exchanged and self._is_weight(key):
            self._by_hand.add(key)
        elif (
            (weight := self._weights.get(key))
            and weight.local
            and (parameter := weight.parameter()) is not None
        ):
            if parameter.grad is not None:
                if weight.name[0] < 0 and weight.stepped is None:
                    name, _ = Names().memory(storage_of(parameter))
                    weight.name = (-1, name or f"a parameter of shape {list(parameter.shape)}")
                weight.stepped = weight.stepped or (weight.local, write.op.site)
                weight.norm = _norm(parameter)
            weight.local = None

    def _is_weight(self, key: int) -> bool:
        return key in self._weights or any(key in r.storages for r in self.reducers.values())

    def armed(self, module: nn.Module, reducer: Reducer) -> None:
        """Sample the weights: in a healthy group they are equal whenever an averaged forward begins."""
        turn = reducer.reductions
        if self.recorder.send and (turn < 256 or turn % 64 == 0):
            sample = self._samples[reducer.index, turn] = {}
            for name, parameter in module.named_parameters():
                if id(parameter) in reducer.names and (storage := storage_of(parameter)) is not None:
                    write = self.recorder.last_writes.get(storage)
                    sample[name] = (_norm(parameter), write and write.op.site, id(storage))
            for old in [key for key in self._samples if key[0] == reducer.index][1:-3]:
                del self._samples[old]

    def conclude(self) -> list[Finding]:
        """One rank alone can be sure only of parameters inside a wrapped module."""
        return [finding for finding, norms in self._suspects() if all(index >= 0 for index, _ in norms)]

    def evidence(self) -> Evidence:
        samples = {
            turn: {
                name: (norm.item(), site)
                for name, (norm, site, key) in sample.items()
                if key not in self._by_hand
            }
            for turn, sample in self._samples.items()
        }
        return Evidence(self._suspects(), samples)

    def _suspects(self) -> list[tuple[Finding, dict[Any, tuple[float | None, float]]]]:
        groups: dict[Any, dict[Any, tuple[float | None, float]]] = defaultdict(dict)
        for key, weight in self._weights.items():
            if weight.stepped and weight.norm is not None and key not in self._by_hand:
                local, step = weight.stepped
                groups[local.why, local.backward, weight.name[0] < 0].setdefault("first", weight.stepped)
                groups[local.why, local.backward, weight.name[0] < 0][weight.name] = (
                    weight.first,
                    weight.norm.item(),
                )
        return [(_finding(*norms.pop("first"), norms), norms) for norms in groups.values()]


def _finding(local: Local, step: Site | None, norms: dict[Any, Any]) -> Finding:
    reason, forward_label, fix = _WHY[local.why]
    names = tuple(sorted(name for _, name in norms))
    spans = span("cause", local.forward, forward_label)
    spans += span("cause", local.backward, "these gradients were never averaged")
    spans += span("failure", step, "each rank steps on its own gradients here")
    return Finding(
        "rank_divergence", f"the ranks drift apart in {quoted(names)}: {reason}", fix, spans, names
    )


def _norm(parameter: Tensor) -> Tensor:
    return torch.linalg.vector_norm(
        parameter.detach(), dtype=None if parameter.is_complex() else torch.float64
    )
