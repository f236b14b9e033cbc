"""Notice the tempting shortcuts that a training run takes, so that a refusal can say why."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

WHY = {
    "retain_graph": "The run used retain_graph=True. That keeps the old graph's saved tensors. It does not "
    "stop a loss from reaching into that graph, nor protect its tensors from being overwritten.",
    "data": "The run used .data. That hides a write from the version check, or cuts the graph: "
    "the error goes, and the gradient is not that of your loss.",
    "detach": "The run used detach(). No gradient passes a detach, so it is the fault if what "
    "comes before it should learn from that loss.",
    "find_unused_parameters": "DDP ran with find_unused_parameters=True. That writes off the parameters "
    "that the last forward's outputs do not reach. It neither trains them nor lets them be marked later.",
    "static_graph": "DDP ran with static_graph=True. That promises that every step uses the parameters "
    "in the same way. It does not average a gradient that arrives after the reduction.",
    "bypass": "The module ran with gradients on, outside its wrapper's forward. A wrapper can only "
    "split or average the work that goes through it, and nn.DataParallel splits none without several GPUs.",
}


class Watcher(TorchFunctionMode):
    """Collects keys of `WHY`, and counts DDP's gradient all-reduces."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.seen: set[str] = set()
        self.all_reduces = 0
        self._modules = set(model.modules())
        self._wrappers: set[nn.Module] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("retain_graph") and not kwargs.get("create_graph"):
            self.seen.add("retain_graph")
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(("torch", "gradclinic")):
            if func is torch.Tensor.detach:
                self.seen.add("detach")
            elif getattr(func, "__self__", None) is torch.Tensor.data:
                self.seen.add("data")
        return func(*args, **kwargs)

    def _before_forward(self, module: nn.Module, _args: Any) -> None:
        if isinstance(module, DistributedDataParallel) and module not in self._wrappers:
            self._wrappers.add(module)
            self.seen.update(
                name for name in ("find_unused_parameters", "static_graph") if getattr(module, name)
            )
            module.register_comm_hook(None, self._count)
        if module in self._modules and torch.is_grad_enabled() and not _inside_ddp():
            self.seen.add("bypass")

    def _count(self, _state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        self.all_reduces += 1
        return allreduce_hook(dist.group.WORLD, bucket)  # type: ignore[arg-type]


def _inside_ddp() -> bool:
    """Is DDP's forward running, or a backward that repeats part of it? DataParallel runs replicas instead."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals.get("__name__", "").startswith(
            ("torch.nn.parallel.distributed", "torch.autograd")
        ):
            return True
    return False


@contextmanager
def watching(model: nn.Module) -> Iterator[Watcher]:
    """Watch how `model` is trained inside the block."""
    watcher = Watcher(model)
    with register_module_forward_pre_hook(watcher._before_forward), watcher:
        yield watcher
