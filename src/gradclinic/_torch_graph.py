"""The private torch names that reading a graph relies on."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

# torch 2.8 does not show what a saved-tensor slot holds, or whether hooks guard it.
SLOTS_ARE_OPEN = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")


class PackedError(Exception):
    """Reading this saved tensor would run an unpack hook, such as a checkpoint's second forward."""


@functools.cache
def saved_names(node_type: type) -> tuple[str, ...]:
    """The names under which this kind of node saves a tensor or a list of them."""
    return tuple(
        name.removeprefix("_raw_saved_") for name in dir(node_type) if name.startswith("_raw_saved_")
    )


def saved_slots(node: Any, name: str) -> Any:
    """The slot, or tuple of slots, behind a saved name. Raises for a list that has been freed."""
    return getattr(node, f"_raw_saved_{name}")


def slot_data(slot: Any) -> torch.Tensor | None:
    """What a slot holds, stale or not, where torch shows it."""
    data = slot.data if SLOTS_ARE_OPEN else None
    return data if isinstance(data, torch.Tensor) else None


def unpack_saved(node: Any, name: str, slot: Any, index: int | None) -> torch.Tensor | None:
    """Read a saved tensor as backward would, with torch's errors, but never through an unpack hook."""
    custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    attribute = "saved_tensors" if custom else f"_saved_{name}"
    if not SLOTS_ARE_OPEN:
        value = _without_python_calls(functools.partial(getattr, node, attribute))
        return value if index is None else value[index]
    if slot.unpack_hook is not None:
        raise PackedError
    if index is None:
        return getattr(node, attribute)
    try:
        return slot.unpack()
    except RuntimeError as error:
        if "detached in-place" not in str(error):
            raise
    # Only its node can unpack an output. That reads the whole list, which some Functions allow only once.
    once = custom and getattr(node._forward_cls, "clear_saved_tensors_on_access", False)
    return slot.data if once or slot.data._version == 0 else getattr(node, attribute)[index]


def _without_python_calls(read: Callable[[], Any]) -> Any:
    """Run `read`, stopping it at the first Python function it enters: that can only be an unpack hook."""

    def refuse(frame: Any, event: str, arg: Any) -> None:
        if event == "call":
            raise PackedError

    if sys.getprofile() is not None:
        return read()
    with torch._C._DisableTorchDispatch():
        sys.setprofile(refuse)
        try:
            return read()
        finally:
            sys.setprofile(None)


def tensor_version(tensor: torch.Tensor) -> int:
    """How many in-place writes the tensor and its views have had."""
    return 0 if tensor.is_inference() else tensor._version


def output_shapes(node: Any) -> tuple[tuple[int, ...] | None, ...]:
    """The shapes of what the node's forward op returned; None for a nested tensor."""
    return tuple(None if meta.is_nested_tensor else tuple(meta.shape) for meta in node._input_metadata)


def creation_order(node: Any) -> int:
    """A number that grows with each node that a thread creates."""
    return node._sequence_nr()
