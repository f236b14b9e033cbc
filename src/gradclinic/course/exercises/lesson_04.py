"""Lesson 4's exercises."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradclinic.course.check.questions import Build, Prediction
from gradclinic.course.check.reference import Given, Steps
from gradclinic.course.check.training import Repair

Wrap = Callable[[nn.Module], nn.Module]  # torch's DDP, or the toy


def autoencoder(rank: int) -> Given:
    torch.manual_seed(0)
    parts = nn.ModuleDict({"encoder": nn.Linear(6, 2), "decoder": nn.Linear(2, 6)})
    return parts, list(torch.randn(2, 3, 16, 6)[rank])


def end_to_end(parts: Any, loader: Any, cut: bool = False) -> Steps:
    norms = []
    for inputs in loader:
        codes = parts.encoder(inputs)
        norms.append(codes.norm().item())
        yield {parts.decoder if cut else parts: F.mse_loss(parts.decoder(codes), inputs)}
    return norms


def two_layers(rank: int) -> tuple[nn.Sequential, torch.Tensor]:
    torch.manual_seed(rank)
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), torch.full((1, 2), 1.0 + rank)


def healthy(wrap: Wrap, rank: int) -> Any:
    layers, inputs = two_layers(rank)
    model = wrap(layers)
    for _ in range(2):
        model(inputs).pow(2).sum().backward()
    return sum(parameter.grad.sum() for parameter in layers.parameters() if parameter.grad is not None)


def unused_layer(wrap: Wrap, rank: int) -> None:
    layers, inputs = two_layers(rank)
    layers[0].register_forward_hook(lambda _layer, _inputs, output: output.detach())
    model = wrap(layers)
    for _ in range(2):
        model(inputs).sum().backward()


def extra_backward_first(wrap: Wrap, rank: int) -> None:
    layers, inputs = two_layers(rank)
    model = wrap(layers)
    loss = model(inputs).sum()
    layers[1](inputs).sum().backward()
    loss.backward()


def extra_backward_last(wrap: Wrap, rank: int) -> Any:
    layers, inputs = two_layers(rank)
    model = wrap(layers)
    model(inputs).sum().backward()
    last: Any = layers[1]
    last(inputs).sum().backward()
    return last.weight.grad.sum()


class TwoBranches(nn.Module):
    """Gradients arrive in one order on rank 0, and in the other on rank 1."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.left, self.right = nn.Linear(2, 1), nn.Linear(2, 1)
        self.rank = rank

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.rank == 0:
            return self.left(inputs) + 3 * self.right(inputs)
        return 3 * self.right(inputs) + self.left(inputs)


def orders_differ(wrap: Wrap, rank: int) -> Any:
    branches = TwoBranches(rank)
    model = wrap(branches)
    model(torch.full((1, 2), 1.0 + rank)).sum().backward()
    return sum(parameter.grad.sum() for parameter in branches.left.parameters() if parameter.grad is not None)


EXERCISES = {
    "4.1": Prediction(
        {
            8: "An all-reduce does add the gradients up. What else does DDP do to them?",
            6: "That would take an average of the two starting weights. Does DDP ever average weights?",
            (4, 8): "That leaves each rank its own starting weight. What does DDP's constructor do?",
        },
        ranks=2,
    ),
    "4.2": Prediction(
        {
            "runs": "It would, if DDP knew that the layer is frozen. When does DDP look at requires_grad?",
            "no grad path": "The second layer still requires grad, so the loss has a graph.",
        },
        ranks=2,
    ),
    "4.3": Repair(
        autoencoder,
        end_to_end,
        ranks=2,
        returns="the norm of each batch's codes",
        near_misses={
            "The decoder learns, but no gradient gets past it to the encoder.": partial(end_to_end, cut=True),
        },
    ),
    "4.4": Build(
        DistributedDataParallel,
        [healthy, orders_differ, unused_layer, extra_backward_first, extra_backward_last],
        ranks=2,
        timeout=5,
    ),
}
