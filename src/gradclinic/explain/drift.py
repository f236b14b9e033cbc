"""rank_divergence: weights were updated from gradients that DDP never averaged."""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradclinic import _torch
from gradclinic.explain.ddp import Ddp, Reducer
from gradclinic.explain.names import Names
from gradclinic.explain.recorder import Recorder
from gradclinic.explain.records import Call, Op, Pass, Write, storage_of
from gradclinic.explain.report import Finding, quoted, span
from gradclinic.explain.sites import Site

Name = tuple[int, str]  # a reducer's index, and a parameter's name in its module
_OUTSIDE = -1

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
        "this backward came after DDP had finished averaging, which it does once for each forward",
        "computed here, outside the wrapped forward",
        "Compute every output in one wrapped forward, add the losses and call backward once.",
    ),
    "autograd.grad": (
        "DDP averages only what `backward()` leaves in `.grad`",
        "",
        "Call `backward()` on the loss, or all-reduce these gradients yourself.",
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
    step: Site | None = None  # the update that used it
    by_optimizer: bool = False


@dataclass
class Weight:
    """A parameter that took part in a backward along with a wrapped module."""

    parameter: "weakref.ref[Tensor]"
    name: Name
    first_norm: float  # for one that is in no wrapped module; DDP has made the others equal
    local: Local | None = None
    stepped: Local | None = None  # the first update from a local gradient
    norm: Tensor | None = None  # after the latest such update
    offered: Local | None = None  # what autograd.grad returned for it, which counts once it is put in `.grad`
    averaged: bool = False  # since its last update


class Evidence(NamedTuple):
    """Sent at the end, for `joined` to check against the other ranks' weights."""

    suspects: list[tuple[Finding, dict[Name, tuple[float, float]]]]  # with each first and last norm
    samples: dict[tuple[int, int], dict[str, tuple[float, Site | None]]]  # by reducer and reduction


class Drift(Ddp):
    """Follows gradients past the reducer. Ranks that average gradients or weights by hand are left alone."""

    def __init__(self, recorder: Recorder) -> None:
        self._weights: dict[int, Weight] = {}  # by the parameter's id
        self._homes: dict[int, list[Weight]] | None = None  # by the id of its storage, or its gradient's
        self._by_hand: set[Name] = set()  # weights that the user's own collectives keep in step
        self._exchanged = 0  # elements in the user's largest collective since the last backward began
        self._samples: dict[tuple[int, int], dict[str, tuple[Tensor, Site | None]]] = {}
        super().__init__(recorder)

    def reached(self, run: Pass, leaves: dict[Any, list[Op]]) -> None:
        shared = [reducer for reducer in self.reducers.values() if reducer.shared]
        owners = {leaf: reducer for reducer in shared for leaf in leaves if id(leaf) in reducer.names}
        self._exchanged, self._homes = 0, None
        for leaf, uses in leaves.items() if owners else ():
            if isinstance(leaf, nn.Parameter):
                reducer, weight = owners.get(leaf), self._weight(leaf)
                if not run.accumulates:
                    weight.offered = Local("autograd.grad", None, run.op.site)
                elif not (reducer and reducer.armed):
                    weight.local = self._why(reducer, run, uses, weight.averaged)

    def _why(self, reducer: Reducer | None, run: Pass, uses: list[Op], averaged: bool) -> Local:
        use = uses[0].site if uses else None
        if reducer is None:
            return Local("unknown to DDP", use, self.backward_site)
        # A reentrant checkpoint runs its ops again, outside any forward: go by where it was called.
        forward = next(filter(None, map(reducer.forward_of, [run.op] if run.nested else uses)), None)
        if forward:
            return (
                Local("late", None, self.backward_site)
                if forward.synced
                else Local("no_sync", forward.op.site, self.backward_site)
            )
        return Local(
            "late" if averaged else "bypass",
            use.caller if use and use.in_forward else use,
            self.backward_site,
        )

    def _known(self, tensor: Tensor) -> Weight | None:
        weight = self._weights.get(id(tensor))
        return weight if weight and weight.parameter() is tensor else None

    def _weight(self, parameter: Tensor) -> Weight:
        key, weights = id(parameter), self._weights
        if not self._known(parameter):
            reducers = self.reducers.items()
            inside = ((r.index, n) for m, r in reducers for n, p in m.named_parameters() if p is parameter)
            name = next(inside, (_OUTSIDE, ""))
            reference = weakref.ref(parameter, lambda _: weights[key].stepped or weights.pop(key))
            weights[key] = Weight(reference, name, _norm(parameter).item() if name[0] == _OUTSIDE else 0.0)
        return weights[key]

    def averaged(self, reducer: Reducer) -> None:
        for weight in filter(None, map(self._weights.get, reducer.names)):
            weight.local, weight.offered, weight.averaged = None, None, True

    def before_change(self, call: Call) -> None:
        if call.collective:
            self._exchanged = max([self._exchanged, *(tensor.numel() for tensor in call.inputs)])
        elif call.name in (".grad =", ".data =") and (weight := self._known(call.args[0])):
            if call.name == ".data =":
                self._updated(weight, call.args[0], call.op)
            elif call.args[1] is None or self._exchanged >= call.args[0].numel():
                weight.local = None
            else:
                weight.local, self._homes = weight.local or weight.offered, None

    def wrote(self, tensor: Tensor, write: Write) -> None:
        if not self._weights:
            return
        if weight := self._known(tensor):
            return self._updated(weight, tensor, write.op)
        storage = storage_of(tensor)
        # Inside backward, hooks write to gradients that are only now being made.
        if self._homes is None or (_torch.running_node() is not None and id(storage) not in self._homes):
            self._homes = defaultdict(list)
            for weight in self._weights.values():
                for part in _parts(weight):
                    self._homes[id(storage_of(part))].append(weight)
        for weight in self._homes.get(id(storage), ()):
            parts = _parts(weight)
            if parts and storage_of(parts[0]) is storage:
                self._updated(weight, parts[0], write.op)
            elif parts[1:] and storage_of(parts[1]) is storage and self._exchanged >= parts[1].numel():
                weight.local = None

    def _updated(self, weight: Weight, parameter: Tensor, op: Op) -> None:
        by_optimizer = op.name.endswith(".step")
        if self._exchanged >= parameter.numel() and not by_optimizer:
            self._by_hand.add(weight.name)
        elif (
            weight.local
            and parameter.grad is not None
            and op.layer is None
            and not op.name.startswith("copy_")
        ):
            if weight.name == (_OUTSIDE, ""):
                name, _ = Names().memory(storage_of(parameter))
                weight.name = (_OUTSIDE, name or f"a parameter of shape {list(parameter.shape)}")
            weight.stepped = weight.stepped or weight.local._replace(step=op.site, by_optimizer=by_optimizer)
            weight.norm = _norm(parameter)
        elif weight.averaged and weight.stepped and not (by_optimizer or weight.stepped.by_optimizer):
            weight.stepped = None  # as in sharpness-aware training: there, an averaged backward, and back
        weight.local, weight.offered, weight.averaged = None, None, False

    def armed(self, module: nn.Module, reducer: Reducer) -> None:
        """Sample the weights: in a healthy group they are equal whenever an averaged forward begins."""
        turn = reducer.reductions
        if self.recorder.send and (turn < 256 or turn % 64 == 0):
            sample = self._samples[reducer.index, turn] = {}
            for name, parameter in module.named_parameters():
                weight, storage = self._weights.get(id(parameter)), storage_of(parameter)
                moved = weight is not None and weight.stepped is not None and not weight.stepped.by_optimizer
                if id(parameter) in reducer.names and storage is not None and not moved:
                    write = self.recorder.last_writes.get(storage)
                    sample[name] = (
                        _norm(parameter),
                        write.op.site if write and "DDP" not in write.op.name else None,
                    )
            for old in [key for key in self._samples if key[0] == reducer.index][1:-3]:
                del self._samples[old]

    def conclude(self) -> list[Finding]:
        """One rank alone can be sure only of parameters inside a wrapped module."""
        return [finding for finding, norms in self._suspects() if all(name[0] != _OUTSIDE for name in norms)]

    def evidence(self) -> Evidence:
        samples = {
            turn: {
                n: (norm.item(), site)
                for n, (norm, site) in sample.items()
                if (turn[0], n) not in self._by_hand
            }
            for turn, sample in self._samples.items()
        }
        return Evidence(self._suspects(), samples)

    def _suspects(self) -> list[tuple[Finding, dict[Name, tuple[float, float]]]]:
        groups: dict[Any, tuple[Local, dict[Name, tuple[float, float]]]] = {}
        for weight in sorted(self._weights.values(), key=lambda weight: weight.name):
            if weight.stepped and weight.norm is not None and weight.name not in self._by_hand:
                key = (weight.stepped.why, weight.stepped.backward, weight.name[0] == _OUTSIDE)
                _, norms = groups.setdefault(key, (weight.stepped, {}))
                norms[weight.name] = (weight.first_norm, weight.norm.item())
        return [
            (_finding(local, tuple(name for _, name in norms)), norms) for local, norms in groups.values()
        ]


def _finding(local: Local, names: tuple[str, ...]) -> Finding:
    reason, forward_label, fix = _WHY[local.why]
    spans = span("cause", local.forward, forward_label)
    spans += span("cause", local.backward, "these gradients were never averaged")
    spans += span("failure", local.step, "each rank steps on its own gradients here")
    return Finding(
        "rank_divergence", f"the ranks drift apart in {quoted(names)}: {reason}", fix, spans, names
    )


def _parts(weight: Weight) -> list[Tensor]:
    """The parameter and its gradient, as far as they exist."""
    parameter = weight.parameter()
    return [] if parameter is None else [parameter] if parameter.grad is None else [parameter, parameter.grad]


def _norm(parameter: Tensor) -> Tensor:
    precise = torch.complex128 if parameter.is_complex() else torch.float64
    return torch.linalg.vector_norm(parameter.detach(), dtype=precise)
