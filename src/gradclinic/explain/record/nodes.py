"""Each node's history: the call that made it, what it saved, and the pass that freed it.

The history lives in the node's own `metadata`. It goes when the node goes, and a later block can read it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gradclinic import _torch
from gradclinic.explain.record import memory
from gradclinic.explain.record.events import Call, Op, Pass
from gradclinic.explain.record.saved import Need, Saved
from gradclinic.explain.record.sites import Site
from gradclinic.explain.record.snapshots import MAX_FOREIGN_BYTES

if TYPE_CHECKING:
    from gradclinic.explain.record.recorder import Recorder

_KEY = "gradclinic"
_IN_SLOT = Need.SLOT


@dataclass(slots=True, eq=False, weakref_slot=True)
class Origin:
    """A node's history."""

    # The node's `next_functions`. Holding them keeps a deep graph safe to free: see `graph.nodes.edges_of`.
    edges: tuple[tuple[Any, int], ...]
    op: Op | None = None  # None if it was made before recording began, or out of the recorder's sight
    saved: tuple[Saved, ...] = ()
    saves: bool | None = None  # whether it saved anything, where the node itself will not tell
    freed_by: Pass | None = None
    freed_unseen: bool = False  # by a pass before recording began
    failed_inside: bool = False  # the pass that its own backward started has just raised


def origin_of(node: Any) -> Origin:
    metadata = node.metadata
    return metadata.get(_KEY) or metadata.setdefault(_KEY, Origin(node.next_functions))


def site_of_node(node: Any) -> Site | None:
    op = origin_of(node).op
    return op.site if op else None


def read_slot(node: Any, slot: str) -> list[Tensor]:
    """The tensors in one of a node's slots; none if they are freed or stale. No hook may guard the slot."""
    attribute = dict(_torch.saved_attributes(node.__class__) or ())[slot]
    try:
        return memory.tensors_in([getattr(node, attribute)])
    except RuntimeError:
        return []


class Nodes:
    """Gives each new node its history."""

    def __init__(self, recorder: Recorder) -> None:
        self._saved, self._snapshots = recorder.saved, recorder.snapshots

    def tag_call(self, call: Call, count: int) -> None:
        """Note the call on the nodes that it made, which have the `count` sequence numbers from its first."""
        first, end, op = call.first_node, call.first_node + count, call.op
        call.packed = _torch.pack_hook() is not None
        nodes: list[Any] = []
        call.nodes = nodes
        edges: list[tuple[Any, int]] = [(output.grad_fn, 0) for output in call.outputs]
        while edges:
            node = edges.pop()[0]
            if (
                node is not None
                and first <= _torch.creation_order(node) < end
                and _KEY not in (entries := node.metadata)
            ):
                entries[_KEY] = origin = self._new_origin(node, op, call.packed, call)
                nodes.append(node)
                if len(nodes) == count:
                    return
                edges += origin.edges

    def tag_gradients(self, gradients: Iterable[Tensor], op: Op) -> None:
        """Note a pass with `create_graph=True` on the nodes that it made.

        Their sequence numbers are no guide: each thread counts its own, and on a GPU the pass runs in a
        thread of the engine's. But every node that the pass ran over has a history, so the new ones are those
        that have none.
        """
        packed = _torch.pack_hook() is not None
        stack: list[Any] = [gradient.grad_fn for gradient in gradients]
        seen = {None}
        while stack:
            node = stack.pop()
            if node in seen or type(node) is _torch.Accumulator:
                continue
            seen.add(node)
            origin = node.metadata.get(_KEY)
            if origin is None:
                origin = node.metadata[_KEY] = self._new_origin(node, op, packed, None)
            # A node with a later tick comes from a hook or a custom Function's backward, inside this pass.
            if origin.op is not None and origin.op.tick >= op.tick:
                stack += [child for child, _ in origin.edges]

    def _new_origin(self, node: Any, op: Op, packed: bool, call: Call | None) -> Origin:
        origin = Origin(node.next_functions, op)
        slots = _torch.saved_attributes(node.__class__)
        if slots is None:
            touched = [*call.inputs, *call.outputs] if call else []
            guesses = [self._saved.watch(tensor, Need.GUESS, "", op) for tensor in touched]
            origin.saved, origin.saves = tuple(filter(None, guesses)), True
            return origin
        if not slots or packed:
            return origin  # reading a packed slot would run the hooks
        function = _torch.function_class(node)
        if function is not None and _torch.reads_saved_tensors_once(function):
            return origin
        for slot, attribute in slots:
            try:
                value = getattr(node, attribute)
            except RuntimeError:  # the call itself has already overwritten it
                continue
            for tensor in value if type(value) is tuple else (value,):
                if tensor is not None and (saved := self._saved.watch(tensor, _IN_SLOT, slot, op)):
                    origin.saved += (saved,)
                    if not tensor.requires_grad:
                        self._copy_if_foreign(saved.storage())
        if function is not None:
            origin.saves = bool(origin.saved)
        return origin

    def _copy_if_foreign(self, storage: memory.Storage | None) -> None:
        # Memory that torch may not resize belongs to someone else, such as NumPy.
        if storage is not None and not storage.resizable() and storage.nbytes() <= MAX_FOREIGN_BYTES:
            self._snapshots.take_foreign(storage)
