"""A quicker way to the recorder's mode, for the operations that torch has written in Python.

`F.relu`, `F.dropout` and `Tensor.backward` reach a mode through `handle_torch_function`. That first sorts the
tensor subclasses among the arguments, and then builds a context manager, which takes longer than a small op.
When our mode is the only one, neither is needed: a subclass gets its turn when the mode makes the call.
"""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gradclinic import _torch


def handler(mode: TorchFunctionMode, original: Callable[..., Any]) -> Callable[..., Any]:
    """What stands in for `handle_torch_function`."""

    @_torch.never_compile
    def hand_over(public_api: Callable[..., Any], relevant_args: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _torch.mode_count() != 1 or _torch.mode_at(0) is not mode:
            return original(public_api, relevant_args, *args, **kwargs)
        _torch.pop_mode()
        try:
            return mode.__torch_function__(public_api, (), args, kwargs)
        finally:
            _torch.push_mode(mode)

    return hand_over
