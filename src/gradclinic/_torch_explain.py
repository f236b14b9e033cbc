"""The private torch names that `explain` relies on."""

import contextlib
import inspect
import operator
import re
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

F = TypeVar("F", bound=Callable[..., Any])

# (owner, name) of what the recorder wraps.
RUN_BACKWARD = (torch.autograd, "_engine_run_backward")
# Up to torch 2.13 `apply` passes through a base class, which sees even an `op = MyFunction.apply` that was
# bound before recording began.
APPLY_PASSES_ON = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
APPLY_FUNCTION = (torch.autograd.Function.__mro__[APPLY_PASSES_ON], "apply")
MAKE_VARIABLE = (type(torch.autograd.Variable), "__call__")
MAKE_PARAMETER = (type(nn.Parameter), "__call__")
MAKE_REPLICA = (nn.Module, "_replicate_for_data_parallel")
BROADCAST_MANY = (torch.distributed, "_broadcast_coalesced")

COLLECTIVES = [
    name
    for name in vars(torch.distributed.ProcessGroup)
    if re.match("_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|(monitored_)?barrier)", name)
]

MODULE_CALL = nn.Module._call_impl.__code__
SET_GRAD_ENABLED = "_set_grad_enabled"

unobserved = torch._C.DisableTorchFunction
next_sequence_number = torch.autograd._get_sequence_nr
running_node = torch._C._current_autograd_node
Accumulator: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]

_version = operator.attrgetter("_version")
_transforming, _tracing = torch._C._are_functorch_transforms_active, torch._C._is_tracing
_dispatch_mode, _FAKE = torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE


def out_of_sight() -> bool:
    """Whether tensors are stand-ins now: under `torch.func`, `torch.jit.trace` or the compiler."""
    return _transforming() or _tracing() or _dispatch_mode(_FAKE) is not None


def never_compile(function: F, nor_its_calls: bool = False) -> F:
    """Have torch.compile leave this function alone. `torch.compiler.disable` would import the compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if nor_its_calls else default)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def pack_hook() -> Callable[..., Any] | None:
    """The saved-tensor hook that would pack whatever an op saved now."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None


def checkpoint_phase() -> str | None:
    """Where a checkpoint with `use_reentrant=False` stands: "forward", "recompute", or None outside one."""
    owner = getattr(pack_hook(), "__qualname__", "").partition(".")[0]
    return {"_checkpoint_hook": "forward", "_recomputation_hook": "recompute"}.get(owner)


def saved_value(node: Any, name: str) -> Any:
    """What a node that has just been made saved under `name`: a tensor, a tuple of them, a flag or None."""
    if name == "tensors" and isinstance(node, torch.autograd.function.BackwardCFunction):
        return node.saved_tensors
    return getattr(node, f"_saved_{name}", None)


def decorated_code(frame: FrameType) -> CodeType | None:
    """If this frame is that of a decorator such as `@torch.no_grad()`, the code that it decorates."""
    if frame.f_code.co_name != "decorate_context":
        return None
    return getattr(inspect.unwrap(frame.f_locals["func"]), "__code__", None)


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def versions(tensors: list[Tensor]) -> list[int]:
    """Each tensor's count of in-place writes; 0 for an inference tensor, which keeps none."""
    try:
        return list(map(_version, tensors))
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def ddp_outputs(output: Any) -> list[Tensor]:
    """The tensors that `find_unused_parameters` starts its search from."""
    return list(torch.nn.parallel.distributed._find_tensors(output))


def ddp_is_plain(module: nn.Module, arguments: Any) -> bool:
    """Whether DDP will compare all of this module's parameters, over a group that its arguments show."""
    on_mesh = any(type(argument).__name__ == "DeviceMesh" for argument in arguments)
    return not on_mesh and not hasattr(module, "_ddp_params_and_buffers_to_ignore")


def mode_depth(mode: TorchFunctionMode) -> int | None:
    """How many modes lie under this one on this thread's stack; None if it is off."""
    stack = torch.overrides._get_current_function_mode_stack()
    return stack.index(mode) if mode in stack else None


def place_mode(mode: TorchFunctionMode, depth: int | None) -> None:
    """Put the mode at a depth, or take it off, whatever other modes have been entered since."""
    stack = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    stack = [other for other in reversed(stack) if other is not mode]
    if depth is not None:
        stack.insert(depth, mode)
    for other in stack:
        torch.overrides._push_mode(other)


@contextlib.contextmanager
def mode_set(mode: TorchFunctionMode, on: bool) -> Iterator[None]:
    """Have the mode on, or off, in this thread for the length of a block."""
    depth = mode_depth(mode)
    if on == (depth is None):
        place_mode(mode, torch._C._len_torch_function_stack() if on else None)
    try:
        yield
    finally:
        place_mode(mode, depth)
