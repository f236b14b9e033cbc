"""The task that every program in this folder learns, and the mark that ties a program to its advice."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

REMEDIES = []


def applies(**ways):
    """Each keyword is a way to repair the program, and its value the advice, or pieces, that it follows.

    The program takes the way, or None to have its fault, and returns the `Net` that it has trained.
    """

    def register(program):
        REMEDIES.append(
            (program, {way: each if isinstance(each, tuple) else (each,) for way, each in ways.items()})
        )
        return program

    return register


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.head = nn.Linear(4, 8), nn.Linear(8, 1)
        self.at_first = [parameter.tolist() for parameter in self.parameters()]

    def features(self, x):
        return self.trunk(x).tanh()

    def forward(self, x):
        return self.head(self.features(x))


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def batches(count=40):
    generator = torch.Generator().manual_seed(1 + rank())
    for _ in range(count):
        x = torch.randn(16, 4, generator=generator)
        yield x, target(x)


def target(x):
    return x[:, :1] - 0.5 * x[:, 1:2] + 0.5


def sgd(*modules, **options):
    parameters = [each for module in modules for each in module.parameters()]
    return torch.optim.SGD(parameters, **{"lr": 0.05} | options)


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(net, predict=None, optimizer=None, data=None):
    optimizer = optimizer or sgd(net)
    for x, y in data or batches():
        step(optimizer, F.mse_loss((predict or net)(x), y))
    return getattr(net, "module", net)


def assert_trained(net):
    """The loss on fresh data has fallen to a third, both layers have moved, and the ranks agree."""
    x = torch.randn(256, 4, generator=torch.Generator().manual_seed(99))
    with torch.no_grad():
        after, before = (F.mse_loss(each.head(Net.features(each, x)), target(x)) for each in (net, Net()))
    assert after < before / 3, (before, after)
    now = [each.tolist() for layer in (net.trunk, net.head) for each in (layer.weight, layer.bias)]
    assert all(new != old for new, old in zip(now, net.at_first, strict=True))
    if dist.is_initialized():
        everyones = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, [each.tolist() for each in net.parameters()])
        assert all(each == everyones[0] for each in everyones)
