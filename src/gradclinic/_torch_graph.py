"""The private torch names that the pictures and widgets rely on."""

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# torch 2.8 does not show what a saved-tensor slot holds, or whether hooks guard it.
SLOTS_ARE_OPEN = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")

DDP_PRE_FORWARD = "_pre_forward"
DDP_SYNC_BUFFERS = "_sync_buffers"
REPLICA_ATTRIBUTES = ("_is_replica", "_former_parameters")


class PackedError(Exception):
    """Reading this saved tensor would run an unpack hook, such as a checkpoint's second forward."""


@functools.cache
def saved_names(node_type: Any) -> tuple[str, ...]:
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
    collecting = gc.isenabled()
    gc.disable()  # a collection could run a finalizer, which is a Python function too
    with torch._C._DisableTorchDispatch():
        sys.setprofile(refuse)
        try:
            return read()
        finally:
            sys.setprofile(None)
            if collecting:
                gc.enable()


def tensor_version(tensor: torch.Tensor) -> int:
    """How many in-place writes the tensor and its views have had."""
    return 0 if tensor.is_inference() else tensor._version


def output_shapes(node: Any) -> tuple[tuple[int, ...] | None, ...]:
    """The shapes of what the node's forward op returned; None for a nested tensor."""
    return tuple(None if meta.is_nested_tensor else tuple(meta.shape) for meta in node._input_metadata)


def creation_order(node: Any) -> int:
    """A number that grows with each node that a thread creates."""
    return node._sequence_nr()


def ddp_will_sync(ddp: Any) -> bool:
    """False under `no_sync`."""
    return ddp.require_backward_grad_sync


def ddp_buckets(ddp: Any) -> list[list[torch.Tensor]]:
    """The parameters in each of the reducer's buckets, in the order in which the buckets are reduced."""
    return [bucket.parameters() for bucket in ddp.reducer._get_zeros_like_grad_buckets()]


def watch_collectives(notify: Callable[[str, list[torch.Tensor]], None]) -> TorchDispatchMode:
    """A context that calls `notify(op, tensors)` as each collective starts, those of DDP's C++ included."""

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            op = func.overloadpacket.__name__.strip("_")
            if func.namespace == "c10d" and not op.startswith(("send", "recv")):
                tensors = [each for each in torch.utils._pytree.tree_leaves(args[0]) if torch.is_tensor(each)]
                notify(op.replace("all", "all-", 1), tensors)
            return func(*args, **(kwargs or {}))

    return Watch()
