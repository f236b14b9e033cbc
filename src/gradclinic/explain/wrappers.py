"""wrapper_attribute and replica_state_lost: state that is looked for on one object and lives on another."""

import re
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from gradclinic import _torch_explain as _torch
from gradclinic.explain import sites
from gradclinic.explain.recorder import Call, Family, Recorder
from gradclinic.explain.records import Backward
from gradclinic.explain.report import Finding, listed, span
from gradclinic.explain.sites import Site

_WRAPPERS = (DataParallel, DistributedDataParallel)


class Stray(NamedTuple):
    """An assignment that never reached the module that it was meant for."""

    name: str
    site: Site | None
    wrapper: str | None  # the wrapper's class, if it landed there and not on a replica


class Wrappers(Family):
    """A stray assignment is a fault only if the module is later asked for the value that it never got."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        # Keyed by id: a module may define __eq__, and with it lose its hash.
        self._originals: dict[int, weakref.ref[nn.Module]] = {}  # of replicas
        self._assigned: dict[int, set[str]] = {}  # on each replica
        self._strays: dict[int, dict[str, Stray]] = {}  # of originals
        self._misreads: dict[tuple[Stray, Site], int] = {}  # with the id of the object that was read
        self._watched: set[type] = set()
        self._loads: dict[int, Finding | None] = {}
        self._refused: Finding | None = None
        recorder.wrap(*_torch.MAKE_REPLICA, self._replicate)
        recorder.wrap(nn.Module, "__setattr__", self._setattr)
        recorder.wrap(nn.Module, "load_state_dict", self._load)

    def _keep(self, table: dict[int, Any], module: nn.Module, value: Any) -> Any:
        if id(module) not in table:
            table[id(module)] = value
            weakref.finalize(module, table.pop, id(module), None)
        return table[id(module)]

    def _replicate(self, replicate: Callable[..., nn.Module], module: nn.Module) -> nn.Module:
        replica = replicate(module)
        self._keep(self._originals, replica, weakref.ref(module))
        return replica

    def _setattr(self, assign: Callable[..., None], module: nn.Module, name: str, value: Any) -> None:
        assign(module, name, value)
        frame = sys._getframe(2)
        concerned = (
            id(module) in self._originals or id(module) in self._strays or isinstance(module, _WRAPPERS)
        )
        if concerned and sites.is_users(frame.f_code.co_filename):
            self.recorder.safely(self._note_assignment, module, name, value, sites.here(frame))

    def _note_assignment(self, module: nn.Module, name: str, value: Any, site: Site) -> None:
        # Looking first and then assigning, in one function, is how a cache fills itself.
        for (stray, read), reader in list(self._misreads.items()):
            if (reader, stray.name, read.function) == (id(module), name, site.function):
                del self._misreads[stray, read]
        self._strays.get(id(module), {}).pop(name, None)
        if id(module) in self._originals:
            self._keep(self._assigned, module, set()).add(name)
            meant, stray = self._originals[id(module)](), Stray(name, site, None)
        elif isinstance(module, _WRAPPERS) and name != "module":
            meant, stray = module.module, Stray(name, site, type(module).__name__)
        else:
            return
        if meant is None or _already_has(meant, name, value):
            return
        self._keep(self._strays, meant, {})[name] = stray
        if type(meant) not in self._watched:
            self._watched.add(type(meant))
            self.recorder.wrap(type(meant), "__getattribute__", self._getattribute)

    def _getattribute(self, get: Callable[..., Any], module: nn.Module, name: str) -> Any:
        original = self._originals.get(id(module))
        stray = self._strays.get(id(original() if original else module), {}).get(name)
        if stray and name not in self._assigned.get(id(module), ()):
            frame = sys._getframe(2)
            if sites.is_users(frame.f_code.co_filename):
                key = (stray, sites.site_of(frame))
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
        return _wrong_object(error, site)


def _already_has(module: nn.Module, name: str, value: Any) -> bool:
    missing = object()
    old = getattr(module, name, missing)
    return old is value or (
        type(value) in (bool, int, float, str) and type(old) is type(value) and old == value
    )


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
    spans = span("cause", sites.here(), f"{listed([f'`{key}`' for key in missed], 1)} found no home here")
    fix += " `strict=False` only hides it: those weights stay as they were."
    return Finding("wrapper_attribute", message, fix, spans, tuple(map(_unwrapped, missed)))


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != "module")
