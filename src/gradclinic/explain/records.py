"""What the recorder keeps.

A record about a node lives in the node's own `metadata`, and goes when the node goes. Records point at
storages and modules weakly. So recording keeps nothing alive, and its memory does not grow with the run.
"""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradclinic import _torch
from gradclinic._frames import is_users
from gradclinic.explain import sites
from gradclinic.explain.sites import Site

KEY = "gradclinic"
TICKS = itertools.count()
# Calls that change something other than a tensor's values, or hand those values to someone else.
CHANGES = frozenset({
    "requires_grad_", "detach_", ".requires_grad =", ".data =", ".grad =", _torch.SET_GRAD_ENABLED,
    "numpy", "__array__", "checkpoint",
})  # fmt: skip
_PLAIN_NAMES = {
    "__setitem__": "item assignment",
    "__getitem__": "indexing",
    ".data =": "assigning to `.data`",
}


class Op(NamedTuple):
    """One call into torch: an operator, a custom Function, an optimizer's step, a collective."""

    name: str
    site: Site | None
    tick: int  # later calls have higher ticks
    layer: "weakref.ref[nn.Module] | None" = None  # the library's module that made the call

    @property
    def by(self) -> str:
        """Who did it, as the user would say: the layer's class, or else the operator."""
        layer = self.layer and self.layer()
        return _PLAIN_NAMES.get(self.name, self.name) if layer is None else type(layer).__name__


class Call:
    """A call into torch while it runs. Its line is looked up only if somebody asks."""

    custom: type | None = None  # the class, if this is a custom Function
    collective = False  # if so, it may go on writing after it has returned
    packed = False  # whether saved-tensor hooks took what its nodes saved
    targets: Sequence[Tensor] = ()  # what it says that it will write; other writes show in the versions
    outputs: Sequence[Tensor] = ()
    nodes: Sequence[Any] = ()  # that it made, the output's first
    _op: Op | None = None

    def __init__(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], frame: FrameType) -> None:
        self.name, self.args, self.frame = name, args, frame
        self.inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
        self.versions = _torch.versions(self.inputs)
        self.first_node, self.tick = _torch.next_sequence_number(), next(TICKS)
        suffixed = name[-1] == "_" and name[-2] != "_" and name not in CHANGES
        if suffixed or name == "__setitem__" or kwargs.get("inplace"):
            self.targets = tensors_in(args[:1] or self.inputs[:1])
        elif name.startswith("embedding") and kwargs.get("max_norm") is not None:
            self.targets = self.inputs[1:2]
        elif "out" in kwargs:
            self.targets = tensors_in([kwargs["out"]])

    @property
    def op(self) -> Op:
        if self._op is None:
            frame: FrameType | None = self.frame
            layer = None
            while frame is not None and not is_users(frame.f_code.co_filename):
                if layer is None and frame.f_code is _torch.MODULE_CALL:
                    layer = weakref.ref(frame.f_locals["self"])
                frame = frame.f_back
            self._op = Op(self.name, frame and sites.here(frame), self.tick, layer)
        return self._op


class Write(NamedTuple):
    """An op wrote to a tensor, and moved that tensor's version counter from `before` to `after`."""

    op: Op
    before: int
    after: int
    through_data: bool = False


class Saved(weakref.ref):
    """A tensor that a node saved, as a weak reference to its storage.

    `weakref.getweakrefs(storage)` is then the list of who still needs that memory, through any view or alias.
    """

    __slots__ = ("bump", "change", "identity", "name", "op", "original", "version", "view")

    name: str | None  # the slot, where its value matters to backward; None where that is not sure
    op: Op
    view: tuple[torch.dtype, Any, tuple[int, ...], tuple[int, ...]]
    identity: int
    version: int
    bump: Write | None  # the write that moved its version
    change: Op | None  # the write since which its values differ from `original`
    original: Tensor | None


@dataclass(frozen=True)
class Pass:
    """One run of the autograd engine. A reentrant checkpoint runs its own inside the user's."""

    op: Op
    accumulates: bool  # backward(), as opposed to autograd.grad()
    frees: bool
    nested: bool


@dataclass(slots=True)
class Origin:
    """A node's history."""

    op: Op | None = None  # None: made before recording began, or out of the recorder's sight
    saved: tuple[Saved, ...] = ()
    unread: bool = False  # its slots have yet to be looked into
    settled: bool = False  # nothing at or below it is left to look into
    saves: bool | None = None  # whether it saved anything, where the node itself will not tell
    freed_by: Pass | None = None
    freed_unseen: bool = False  # by a pass before recording began
    raised: bool = False  # in the pass that is failing now


@dataclass(frozen=True)
class Backward:
    """A pass while it runs, with the graph that it runs over."""

    run: Pass
    outputs: tuple[Any, ...]
    inputs: tuple[Any, ...]
    nodes: list[Any]
    gradients: list[Tensor] = field(default_factory=list)  # what autograd.grad returned


def origin_of(node: Any) -> Origin:
    return node.metadata.get(KEY) or node.metadata.setdefault(KEY, Origin())


def site_of_node(node: Any) -> Site | None:
    op = origin_of(node).op
    return op and op.site


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """The memory that a tensor shares with its views and aliases; None for sparse and lazy tensors."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):
        return None


def read_saved(node: Any, name: str) -> list[Tensor]:
    """The tensors in one of a node's slots; none if they are freed or stale. No hook may guard the slot."""
    try:
        value = _torch.saved_value(node, name)
    except RuntimeError:
        return []
    if type(value) is tuple:
        return [tensor for tensor in value if tensor is not None]
    return [] if value is None else [value]


def watch(tensor: Tensor, name: str | None, op: Op) -> list[Saved]:
    """A record that this tensor is needed as it is now, in a list; empty if its memory is out of reach."""
    storage = storage_of(tensor)
    if storage is None or tensor.is_nested:
        return []
    saved = Saved(storage)
    saved.name, saved.op = name, op
    saved.view = (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
    saved.identity, saved.version = id(tensor), _torch.versions([tensor])[0]
    saved.bump = saved.change = saved.original = None
    return [saved]


def watchers(storage: torch.UntypedStorage | None) -> list[Saved]:
    return [ref for ref in weakref.getweakrefs(storage) if type(ref) is Saved]


def tensors_in(values: Any) -> list[Tensor]:
    """The tensors among some arguments or results, and inside their lists and tuples."""
    found = []
    for value in values:
        if type(value) in _NEVER_TENSORS:  # asking isinstance about a Tensor is slow to say no
            continue
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and isinstance(value[0], _MAY_HOLD_TENSORS):
            found += tensors_in(value)
    return found


_NEVER_TENSORS = frozenset({int, float, bool, str, type(None)})
# Judging a list by its first item spares a walk through data such as `torch.tensor(a_million_numbers)`.
_MAY_HOLD_TENSORS = (Tensor, list, tuple, slice, type(None), type(...))
