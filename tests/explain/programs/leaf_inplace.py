import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def _mlp(outputs=1):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))


def _batch():
    return torch.randn(6, 4)


def row_of_a_weight_set():
    """`table.weight` is a leaf"""
    table = nn.Embedding(4, 4)
    table.weight[0] = 0  # cause


def initialised_outside_no_grad():
    """torch.no_grad()"""
    nn.Linear(4, 4).weight.normal_()  # cause


def through_a_view():
    """through a view"""
    weight = torch.ones(2, 2, requires_grad=True)
    flat = weight.view(-1)
    flat *= 2  # cause


def adversarial_input_meets_an_in_place_layer():
    """inplace=False"""
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 1))
    model(_batch().requires_grad_())  # cause


def accumulator_that_requires_grad():
    total = torch.zeros((), requires_grad=True)
    total += _mlp()(_batch()).sum()  # cause


def temperature_clamped_in_forward():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones(()))

        def forward(self, x):
            return x / self.temperature.clamp_(0.01, 1)  # cause

    Scaled()(_batch())


def found_only_when_a_checkpoint_runs_again():
    def block(x):
        x += 1  # cause
        return x * 2

    h = _mlp(4)(_batch())
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):
        out = checkpoint(block, h, use_reentrant=True)
    out.sum().backward()
