"""Note each collective as a rank enters it, so that the ranks can be lined up afterwards."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from enum import Enum
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradclinic.explain.record import sites
from gradclinic.explain.record.effects import Effect
from gradclinic.explain.record.events import Call
from gradclinic.explain.record.memory import tensors_in
from gradclinic.explain.record.sites import Site

if TYPE_CHECKING:
    from gradclinic.explain.record.recorder import Recorder


class DdpTask(Enum):
    """The collectives that DDP makes by itself, with their names for display."""

    CHECK_MODEL = "DDP's check of the model"
    BROADCAST_MODEL = "DDP's broadcast of the model"
    BROADCAST_BUFFERS = "DDP's buffer broadcast"
    BROADCAST_BUCKETS = "DDP's bucket broadcast"
    AVERAGE = "DDP's gradient all-reduce"


class Collective(NamedTuple):
    """What a rank is about to wait in. Ranks that agree have the same `signature` at the same turn."""

    group: tuple[str, tuple[int, ...]]  # its name and its ranks
    name: str
    signature: tuple[Any, ...]
    site: Site | None
    task: DdpTask | None = None


class Collectives:
    """Wraps the process group's own methods, which every function of `torch.distributed` ends in."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._open_joins = 0

    def note_for_ddp(self, group: Any, task: DdpTask, details: Any, site: Site | None) -> None:
        self._send(group, task.value, (task, details), site, task)

    def _send(
        self,
        group: Any,
        name: str,
        signature: tuple[Any, ...],
        site: Site | None,
        task: DdpTask | None = None,
    ) -> None:
        # Inside Join the ranks differ on purpose, and answer each other from C++.
        if self._recorder.send and not self._open_joins:
            members = (group.group_name, tuple(dist.get_process_group_ranks(group)))
            self._recorder.send(Collective(members, name, signature, site, task))

    def run(self, method: str, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Around one of the collective methods of a process group."""
        call = self._recorder.observe(self._begin, method, args, kwargs, sys._getframe(1))
        return self._recorder.calls.run(run, args, kwargs, call)

    def _begin(self, method: str, args: Any, kwargs: Any, frame: FrameType) -> Call:
        group, *arguments = args
        name = _outermost_function(frame, dist.all_gather_object.__module__) or method
        call = self._recorder.calls.new_call(name, Effect.COLLECTIVE, args, kwargs, frame)
        call.targets = tensors_in(arguments[:1])
        self._send(group, name, _signature(method, arguments), call.op.site)
        return self._recorder.calls.announce(call)

    def broadcast_for_ddp(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Around the function with which DDP sends rank 0's weights or buffers to the others."""
        call = self._recorder.observe(self._begin_broadcast, args, sys._getframe(1))
        return self._recorder.calls.run(run, args, kwargs, call)

    def _begin_broadcast(self, args: Any, frame: FrameType) -> Call:
        group, tensors = args[:2]
        if _outermost_function(frame, DistributedDataParallel.__module__) == "forward":
            task, effect = DdpTask.BROADCAST_BUFFERS, Effect.BUFFER_BROADCAST
        else:
            task, effect = DdpTask.BROADCAST_MODEL, Effect.MODEL_BROADCAST
        call = self._recorder.calls.new_call(task.value, effect, args, {}, frame)
        call.targets = list(tensors)
        self.note_for_ddp(group, task, _sizes(tensors), call.op.site)
        return self._recorder.calls.announce(call)

    def enter_join(self, enter: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._open_joins += 1
        return enter(*args, **kwargs)

    def exit_join(self, leave: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            return leave(*args, **kwargs)
        finally:
            self._open_joins = max(self._open_joins - 1, 0)  # it may have been entered before recording began


def _outermost_function(frame: FrameType, module: str) -> str | None:
    """The function of this module of torch's that was called first under the user's line.

    One `all_gather_object` makes two all-gathers, and the user knows them by its name.
    """
    frames = [each for each in sites.library_frames(frame) if each.f_globals.get("__name__") == module]
    return frames[-1].f_code.co_name if frames else None


def _signature(method: str, args: list[Any]) -> tuple[Any, ...]:
    """What the ranks must agree on: the method, the sizes of its tensors and its root."""
    root = next((options.rootRank for options in args if hasattr(options, "rootRank")), None)
    # A barrier has no size, and the others here may be uneven.
    if method in ("gather", "scatter") or any(word in method for word in ("barrier", "to_all", "toall")):
        return method, (), root
    # The outputs come first. For a reduce-scatter only the inputs are the same on every rank.
    tensors = args[1:2] if "scatter" in method else args[:1]
    return method, _sizes(tensors_in(tensors)), root


def _sizes(tensors: Iterable[Tensor]) -> tuple[int, ...]:
    return tuple(tensor.numel() * tensor.element_size() for tensor in tensors)
