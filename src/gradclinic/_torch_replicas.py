"""Private torch names behind the DataParallel stand-in."""

import types
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import replicate, scatter_gather


def _rebound(function: Any, **names: Any) -> Callable[..., Any]:
    """A copy of one of torch's functions that sees other globals; torch itself stays unpatched."""
    if missing := [name for name in names if name not in function.__globals__]:
        raise RuntimeError(f"this torch release's {function.__name__}() no longer uses {missing}")
    scope = function.__globals__ | names
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)


def replicate_using(broadcast: Callable[..., Any]) -> Callable[..., Any]:
    """torch's `replicate`, copying tensors with `broadcast(tensors, devices, detach)`."""
    return _rebound(replicate, _broadcast_coalesced_reshape=broadcast)


def scatter_using(split: Callable[..., Any]) -> Callable[..., Any]:
    """torch's `scatter_kwargs`, cutting each tensor with `split(devices, sizes, dim, tensor)`."""
    scatter = _rebound(scatter_gather.scatter, Scatter=types.SimpleNamespace(apply=split))
    return _rebound(scatter_gather.scatter_kwargs, scatter=scatter)


def gather_using(join: Callable[..., Any]) -> Callable[..., Any]:
    """torch's `gather`, joining each tensor's parts with `join(device, dim, *parts)`."""
    return _rebound(scatter_gather.gather, Gather=types.SimpleNamespace(apply=join))
