"""wrapper_attribute and replica_state_lost: state that is looked for on one object and lives on another."""

import re
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from gradclinic import _torch
from gradclinic._frames import is_users
from gradclinic.explain import sites
from gradclinic.explain.recorder import Family, Recorder
from gradclinic.explain.records import Backward, Call, tensors_in
from gradclinic.explain.report import Finding, quoted, span
from gradclinic.explain.sites import Site

_ABSENT = object()
_WRAPPERS = (DataParallel, DistributedDataParallel)


class Stray(NamedTuple):
    """An assignment that never reached the module that it was meant for."""

    name: str
    site: Site | None
    wrapper: str | None  # the wrapper's class, if it landed there and not on a replica


@dataclass
class Replica:
    original: "weakref.ref[nn.Module]"
    missing: dict[str, Stray]  # what earlier calls assigned, and this replica has not assigned for itself


class Wrappers(Family):
    """A stray assignment is a fault only if the module is later asked for the value that it never got."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._replicas: weakref.WeakKeyDictionary[nn.Module, Replica] = weakref.WeakKeyDictionary()
        self._strays: weakref.WeakKeyDictionary[nn.Module, dict[str, Stray]] = weakref.WeakKeyDictionary()
        self._sums: dict[Stray, list[tuple[Any, float]]] = {}  # shape and sum of each tensor last assigned
        self._misreads: dict[tuple[Stray, Site], int] = {}  # with the id of the object that was read
        self._watched: set[type] = set()
        self._loads: dict[int, Finding | None] = {}
        self._refused: Finding | None = None
        recorder.wrap(*_torch.MAKE_REPLICA, self._replicate)
        recorder.wrap(nn.Module, "__setattr__", self._setattr)
        recorder.wrap(nn.Module, "load_state_dict", self._load)

    def _replicate(self, replicate: Callable[..., nn.Module], module: nn.Module) -> nn.Module:
        replica = replicate(module)
        self._replicas[replica] = Replica(weakref.ref(module), dict(self._strays.get(module, ())))
        return replica

    def _setattr(self, assign: Callable[..., None], module: nn.Module, name: str, value: Any) -> None:
        assign(module, name, value)
        if self._replicas or self._strays or isinstance(module, _WRAPPERS):
            self.recorder.safely(self._note_assignment, module, name, value, sys._getframe(2))

    def _note_assignment(self, module: nn.Module, name: str, value: Any, frame: FrameType) -> None:
        if not is_users(frame.f_code.co_filename):
            return
        site, replica = sites.site_of(frame), self._replicas.get(module)
        self._missing(module).pop(name, None)
        stray = Stray(name, site, type(module).__name__ if isinstance(module, _WRAPPERS) else None)
        # Looking first and then assigning is how a cache fills itself; but a cache is the same every time.
        for (old, read), reader in list(self._misreads.items()):
            filled = (reader, old.name) == (id(module), name) and (replica or read.function == site.function)
            if filled and not (replica and self._evolves(stray, value)):
                del self._misreads[old, read]
        meant = replica.original() if replica else next(iter(_inside(module)), None)
        if meant is None or meant is value or _equal(getattr(meant, name, _ABSENT), value):
            return
        self._strays.setdefault(meant, {})[name] = stray
        self._sums[stray] = _sums(value)
        if type(meant) not in self._watched:
            self._watched.add(type(meant))
            self.recorder.wrap(type(meant), "__getattribute__", self._getattribute)

    def _evolves(self, stray: Stray, value: Any) -> bool:
        pairs = zip(self._sums.get(stray, ()), _sums(value), strict=False)
        return any(old[0] == new[0] and abs(old[1] - new[1]) > 0 for old, new in pairs)

    def _missing(self, module: nn.Module) -> dict[str, Stray]:
        replica = self._replicas.get(module)
        return replica.missing if replica else self._strays.get(module, {})

    def _getattribute(self, get: Callable[..., Any], module: nn.Module, name: str) -> Any:
        if (stray := self._missing(module).get(name)) and is_users(sys._getframe(2).f_code.co_filename):
            key = (stray, sites.site_of(sys._getframe(2)))
            self._misreads.pop(key, None)  # so that the latest read stands last
            self._misreads[key] = id(module)
        return get(module, name)

    def _load(
        self, load: Callable[..., Any], module: nn.Module, state_dict: Any, *args: Any, **kw: Any
    ) -> Any:
        finding = self.recorder.safely(_prefix_mismatch, module, state_dict)
        self._refused = finding
        result = load(module, state_dict, *args, **kw)
        self._refused = None
        # Only a module's latest load counts: trying the keys both ways is a way to accept either.
        self._loads[id((_inside(module) or [module])[-1])] = finding
        return result

    def conclude(self) -> list[Finding]:
        first_reads = {stray.site: (stray, read) for stray, read in reversed(self._misreads)}
        return [
            *dict.fromkeys(filter(None, self._loads.values())),
            *(_lost(*pair) for pair in reversed(first_reads.values())),
        ]

    def diagnose(self, error: BaseException, during: Call | Backward | None) -> Finding | None:
        if during is not None:
            return None
        message, site = str(error), sites.raised_at(error.__traceback__)
        if self._refused and "in loading state_dict" in message:
            return self._refused
        for stray, read in reversed(self._misreads):
            same_line = site is not None and read.place == site.place
            if same_line or f"'{stray.name}'" in message or "None" in message:
                self._misreads = {key: v for key, v in self._misreads.items() if key[0] != stray}
                return _lost(stray, read)
        for inner in _inside(getattr(error, "obj", None)):
            if site and (lost := self._missing(inner).get(getattr(error, "name", ""))):
                return _lost(lost, site)
        return _wrong_object(error, site)


def _equal(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return old.device == new.device and not new.requires_grad and torch.equal(old, new)
    plain = isinstance(new, bool | int | float | str | list | tuple | dict) and not tensors_in([new])
    return old is new or (plain and repr(old) == repr(new))


def _sums(value: Any) -> list[tuple[Any, float]]:
    return [(t.shape, t.detach().sum().item()) for t in tensors_in([value]) if t.is_floating_point()]


def _lost(stray: Stray, read: Site) -> Finding:
    failure = span("failure", read, "read here, where it never arrived")
    if stray.wrapper:
        message = f"`{stray.name}` was set on the {stray.wrapper} wrapper, and the module inside never got it"
        spans = span("cause", stray.site, "set on the wrapper here") + failure
        return Finding("wrapper_attribute", message, f"Assign to `.module.{stray.name}`.", spans)
    message = f"`{stray.name}` was assigned on a replica, which DataParallel throws away after each call"
    fix = (
        "Return the value from `forward` and pass it back in, or compute it again where it is needed. "
        "Under DistributedDataParallel the attribute would survive."
    )
    spans = span("cause", stray.site, "assigned here, on a replica") + failure
    return Finding("replica_state_lost", message, fix, spans)


def _wrong_object(error: BaseException, site: Site | None) -> Finding | None:
    """The error of asking a wrapper for what its module has, or a plain module for its `.module`."""
    owner, name = getattr(error, "obj", None), getattr(error, "name", None)
    protocol = re.search(
        r"'(\w*DataParallel)'.* (not subscriptable|not iterable|no len|item assign)", str(error)
    )
    if isinstance(error, TypeError) and protocol:
        message = f"{protocol[1]} does not pass indexing, iteration or `len` on to the module inside"
        fix = "Index or iterate over `.module`. Keep calling the wrapper itself for the forward pass."
    elif not isinstance(error, AttributeError) or not isinstance(owner, nn.Module) or name is None:
        return None
    elif isinstance(owner, _WRAPPERS) and any(hasattr(inner, name) for inner in _inside(owner)):
        message = f"`{name}` belongs to the module inside the {type(owner).__name__} wrapper"
        fix = f"Use `.module.{name}`. A training forward must still go through the wrapper itself."
    elif name == "module":
        message = f"this {type(owner).__name__} is not wrapped, so it has no `.module`"
        fix = 'Drop `.module`, or write `getattr(model, "module", model)` to serve both cases.'
    else:
        return None
    return Finding("wrapper_attribute", message, fix, span("cause", site, "asked of the wrong object here"))


def _inside(module: Any) -> list[nn.Module]:
    return [module.module, *_inside(module.module)] if isinstance(module, _WRAPPERS) else []


def _prefix_mismatch(module: nn.Module, state: Any) -> Finding | None:
    """A finding if keys miss their module only by the `module.` that a wrapper adds."""
    if not isinstance(state, Mapping):
        return None
    own = {name for name, _ in (*module.named_parameters(remove_duplicate=False), *module.named_buffers())}
    unfilled = {_unwrapped(name): name for name in own - set(state)}
    missed = [key for key in state if isinstance(key, str) and key not in own and _unwrapped(key) in unfilled]
    if not missed:
        return None
    if len(missed[0]) > len(unfilled[_unwrapped(missed[0])]):
        message = "the keys were saved from a wrapper, so they carry a `module.` that this model's names lack"
        fix = 'Save `model.module.state_dict()`, or take "module." out of the keys before loading.'
    else:
        message = "this model is wrapped, so its names carry a `module.` that the keys lack"
        fix = "Load into `model.module`, or load before wrapping."
    spans = span("cause", sites.here(), f"{quoted(missed, 1)} found no home here")
    fix += " `strict=False` only hides it: those weights stay as they were."
    return Finding("wrapper_attribute", message, fix, spans, tuple(map(_unwrapped, missed)))


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != "module")
