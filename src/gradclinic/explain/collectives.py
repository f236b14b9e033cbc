"""Note each collective as a rank enters it, so that `joined` can line the ranks up afterwards."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.algorithms.join import Join

from gradclinic import _torch
from gradclinic._frames import is_users
from gradclinic.explain import sites
from gradclinic.explain.recorder import Recorder
from gradclinic.explain.records import tensors_in
from gradclinic.explain.sites import Site

BUFFER_BROADCAST = "DDP's buffer broadcast"


class Collective(NamedTuple):
    """What a rank is about to wait in. Ranks that agree have the same `signature` at the same turn."""

    group: tuple[str, tuple[int, ...]]  # its name and its ranks
    name: str
    signature: tuple[Any, ...]
    site: Site | None


class Collectives:
    """Wraps the process group's own methods, which every function of `torch.distributed` ends in."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._joining = 0
        for method in _torch.COLLECTIVES:
            recorder.wrap(dist.ProcessGroup, method, functools.partial(self._run, method))
        recorder.wrap(*_torch.BROADCAST_MANY, self._broadcast_many)
        recorder.wrap(Join, "__enter__", self._enter_join)
        recorder.wrap(Join, "__exit__", self._exit_join)

    def note(self, group: Any, name: str, signature: tuple[Any, ...], site: Site | None) -> None:
        # Inside Join the ranks differ on purpose, and answer each other from C++.
        if self.recorder.send and not self._joining:
            members = (group.group_name, tuple(dist.get_process_group_ranks(group)))
            self.recorder.send(Collective(members, name, signature, site))

    def _run(self, method: str, run: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        name = _public_name(sys._getframe(2)) or method
        self.recorder.safely(lambda: self.note(group, name, _signature(method, args), sites.here()))
        targets = tensors_in(args[:1])
        return self.recorder.record(name, run, (group, *args), kwargs, targets=targets, collective=True)

    def _broadcast_many(self, run: Callable[..., Any], group: Any, tensors: Any, *args: Any) -> Any:
        in_forward = _public_name(sys._getframe(2), "torch.nn.parallel") == "forward"
        name = BUFFER_BROADCAST if in_forward else "DDP's broadcast of the model"
        self.recorder.safely(lambda: self.note(group, name, (name, _sizes(tensors)), sites.here()))
        return self.recorder.record(name, run, (group, tensors, *args), {}, targets=list(tensors))

    def _enter_join(self, enter: Callable[..., Any], join: Join) -> Any:
        self._joining += 1
        return enter(join)

    def _exit_join(self, leave: Callable[..., Any], join: Join, *details: Any) -> Any:
        try:
            return leave(join, *details)
        finally:
            self._joining = max(self._joining - 1, 0)


def _public_name(frame: Any, package: str = "torch.distributed.distributed_c10d") -> str | None:
    """The outermost function of this package that runs under the user's line: `all_gather_object`."""
    name = None
    while frame is not None and not is_users(frame.f_code.co_filename):
        if frame.f_globals.get("__name__", "").startswith(package):
            name = frame.f_code.co_name
        frame = frame.f_back
    return name


def _signature(method: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """What the ranks must agree on. A barrier has no size, and the others here may be uneven."""
    uneven = any(word in method for word in ("barrier", "to_all", "toall")) or method in ("gather", "scatter")
    root = next((arg.rootRank for arg in args if hasattr(arg, "rootRank")), None)
    return method, () if uneven else _sizes(tensors_in(args[1:2] if "scatter" in method else args[:1])), root


def _sizes(tensors: Any) -> tuple[int, ...]:
    return tuple(tensor.numel() * tensor.element_size() for tensor in tensors)
