"""Walk autograd's nodes and read what each has saved, without changing or keeping any of it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from gradclinic import _torch

State = Literal["live", "freed", "stale", "packed"]

_EDGES = "gradclinic.edges"
_STALE = re.compile(
    r"(?:\[\S+ \[([\d, ]*)\]\])?(?:, which [^;]*)? is at version (\d+); expected version (\d+)"
)


@dataclass(frozen=True)
class Saved:
    """One tensor that a node saved for backward.

    A `freed` tensor has left nothing but its name. A `packed` one is held by saved-tensor hooks
    (checkpointing, offloading), where looking at it would run them.
    """

    name: str
    state: State
    shape: tuple[int, ...] | None = None
    saved_version: int | None = None
    current_version: int | None = None
    storage: int | None = None  # equal for tensors that share memory; see `storage_of`
    nbytes: int = 0  # of the whole storage, all of which a saved view keeps alive
    requires_grad: bool = False
    alias: str = ""  # the user's name for this tensor, or for one whose memory it shares
    frozen: bool = False  # that name is a frozen parameter's


def walk(roots: Iterable[Any]) -> Iterator[Any]:
    """Yield once each node that backward would reach from these nodes, depth first. None is skipped."""
    # Holding the nodes, not their ids, keeps torch from making a second Python object for one of them.
    seen = set()
    stack = list(roots)[::-1]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack.extend(child for child, _ in reversed(edges_of(node)))
            yield node


def leaves_among(nodes: Iterable[Any]) -> list[torch.Tensor]:
    """The leaves whose gradients these nodes accumulate."""
    return [node.variable for node in nodes if type(node) is _torch.Accumulator]


def edges_of(node: Any) -> tuple[tuple[Any, int], ...]:
    """`node.next_functions`, read in a way that leaves a deep graph safe to free.

    torch frees a graph in a loop, but from 2.13 on only as long as Python has never seen its nodes. After
    that it recurses, and a long chain overflows the C stack. So each node that we visit also holds its edges
    in its metadata. The last reference to a child then lies in a tuple, and Python frees nested tuples
    without deep recursion.
    """
    edges = node.metadata[_EDGES] = node.next_functions
    return edges


def saved_tensors(node: Any) -> tuple[Saved, ...]:
    """What `node` saved, each under torch's name for it: `self`, `mat2`, `result`, `tensors[0]`."""
    found: list[Saved | None] = []
    for name in _torch.saved_names(node.__class__):
        try:
            slots = _torch.saved_slots(node, name)
        except RuntimeError:
            found.append(Saved(name, "freed"))
            continue
        if isinstance(slots, tuple):
            found += [_read(node, name, slot, index) for index, slot in enumerate(slots)]
        else:
            found.append(_read(node, name, slots, None))
    # Where torch reads a list only as a whole, one fault is reported once for each of its slots.
    return tuple(dict.fromkeys(saved for saved in found if saved is not None))


def storage_of(tensor: torch.Tensor) -> tuple[int | None, int]:
    """The address and size of the tensor's memory; (None, 0) if it has none (empty, meta, sparse)."""
    try:
        storage = tensor.untyped_storage()
        return (storage.data_ptr(), storage.nbytes()) if storage.data_ptr() else (None, 0)
    except (RuntimeError, ValueError):
        return None, 0


def shape_of(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The tensor's shape; None for a nested tensor, which has no single one."""
    return None if tensor.is_nested else tuple(tensor.shape)


def _read(node: Any, name: str, slot: Any, index: int | None) -> Saved | None:
    label = name if index is None else f"{name}[{index}]"
    label_of_fault = label if _torch.SLOTS_ARE_OPEN else name
    try:
        tensor = _torch.unpack_saved(node, name, slot, index)
    except _torch.PackedError:
        return Saved(label_of_fault, "packed")
    except RuntimeError as error:
        if "a second time" in str(error):
            return Saved(label_of_fault, "freed")
        stale = _STALE.search(str(error))
        if stale is None:  # spoiled in place with no version to show for it, as by detach_()
            return Saved(label_of_fault, "stale")
        shape = None if stale[1] is None else tuple(map(int, re.findall(r"\d+", stale[1])))
        data = _torch.slot_data(slot)
        memory = (None, 0) if data is None else storage_of(data)
        return Saved(label_of_fault, "stale", shape, int(stale[3]), int(stale[2]), *memory)
    if tensor is None:  # the slot was not needed, because its gradient was not
        return None
    version = _torch.tensor_version(tensor)
    return Saved(label, "live", shape_of(tensor), version, version, *storage_of(tensor), tensor.requires_grad)
