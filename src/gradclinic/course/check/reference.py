"""Train as a goal says, in the plainest way: one gradient at a time, and no optimizer or wrapper."""

from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

Given = tuple[nn.Module, Any]  # a model, and its batches
# For each step a goal yields which loss trains which module. It may return what `train` should return.
Step = Mapping[nn.Module, Tensor]
Steps = Generator[Step, None, Any]
Goal = Callable[[Any, Any], Iterable[Step]]


def descend(model: nn.Module, batches: Any, goal: Goal, lr: float, clears: bool = True) -> Any:
    """Take a step of SGD for each that `goal` yields. Without `clears`, old gradients pile up."""
    steps = iter(goal(model, batches))
    piles: dict[Tensor, Tensor] = {}
    while True:
        try:
            step = next(steps)
        except StopIteration as end:
            return end.value
        # Every gradient of a step is taken before any weight moves.
        gradients = [pair for module, loss in step.items() for pair in _gradients(module, loss)]
        for parameter, gradient in gradients:
            piles[parameter] = gradient if clears else gradient + piles.get(parameter, 0)
            with torch.no_grad():
                parameter -= lr * piles[parameter]


def mean_over_ranks(tensor: Tensor) -> Tensor:
    """The average of every rank's tensor; in one process, the tensor itself."""
    if not dist.is_initialized():
        return tensor
    share = tensor.detach().contiguous() / dist.get_world_size()
    dist.all_reduce(share)
    return share


def _gradients(module: nn.Module, loss: Tensor) -> list[tuple[Tensor, Tensor]]:
    parameters: list[Tensor] = [parameter for parameter in module.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
    return list(zip(parameters, map(mean_over_ranks, gradients), strict=True))
