import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint


def _mlp(outputs=1):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))


def _batch():
    return torch.randn(6, 4)


def _sgd(*modules):
    return torch.optim.SGD([p for module in modules for p in module.parameters()], lr=0.1)


class _TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x, side="left"):
        return getattr(self, side)(self.trunk(x))


def weight_penalty_on_an_idle_head(rank):
    """`right.weight` ... inside the wrapped `forward`"""
    model = DDP(_TwoHeads(), find_unused_parameters=True)
    out = model(_batch())  # cause
    logged = model.module.right.weight.norm().item()
    penalty = model.module.right.weight.abs().sum()  # cause
    (out.sum() + penalty + logged).backward()


def head_called_outside_the_wrapper(rank):
    model = DDP(_TwoHeads(), find_unused_parameters=True)
    out = model(_batch())  # cause
    extra = model.module.right(_batch())  # cause
    (out + extra).sum().backward()


def head_called_before_the_wrapper(rank):
    model = DDP(_TwoHeads(), find_unused_parameters=True)
    extra = model.module.right(_batch())  # cause
    out = model(_batch())  # cause
    (out + extra).sum().backward()


def auxiliary_loss_left_on_the_module(rank):
    """Return everything"""

    class Net(_TwoHeads):
        def forward(self, x):
            self.auxiliary = self.right(x).sum()  # cause
            return super().forward(x)

    model = DDP(Net(), find_unused_parameters=True)
    out = model(_batch())  # cause
    (out.sum() + model.module.auxiliary).backward()


def two_forwards_with_different_heads(rank):
    """only the last forward"""
    model = DDP(_TwoHeads(), find_unused_parameters=True)
    left = model(_batch(), "left")  # cause
    right = model(_batch(), "right")  # cause
    (left + right).sum().backward()


def a_backward_for_each_output(rank):
    """`trunk.weight` and `trunk.bias` were"""

    class Net(_TwoHeads):
        def forward(self, x):
            h = self.trunk(x)
            return self.left(h), self.right(h)

    model = DDP(Net())
    left, right = model(_batch())
    left.sum().backward(retain_graph=True)  # cause
    right.sum().backward()  # cause


def both_forwards_before_either_backward(rank):
    model = DDP(_TwoHeads())
    losses = [model(_batch(), side).sum() for side in ("left", "right")]
    for loss in losses:
        loss.backward()  # cause


def only_in_a_later_iteration(rank):
    model = DDP(_mlp())
    for step in range(4):
        loss = model(_batch()).sum()
        if step == 3:
            model.module[2].weight.norm().backward()  # cause
        loss.backward()  # cause


def reentrant_checkpoint_hides_from_the_search(rank):
    """use_reentrant=False"""

    class Net(_TwoHeads):
        def forward(self, x):
            return checkpoint(self.left, self.trunk(x), use_reentrant=True)  # cause

    model = DDP(Net(), find_unused_parameters=True)
    out = model(_batch())  # cause
    out.sum().backward()


def two_views_through_one_checkpointed_encoder(rank):
    class Net(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=True)  # cause

    model = DDP(Net(nn.Linear(4, 4), _mlp()))
    (model(_batch()) * model(_batch())).sum().backward()


def weight_tied_across_a_checkpoint(rank):
    class Net(nn.Sequential):
        def forward(self, x):
            h = checkpoint(self[1], self[0](x), use_reentrant=True)  # cause
            return F.linear(h, self[1].weight)  # cause

    model = DDP(Net(nn.Linear(4, 4), nn.Linear(4, 4)))
    model(_batch()).sum().backward()


def weight_decay_on_a_checkpointed_layer(rank):
    class Net(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=True)  # cause

    model = DDP(Net(nn.Linear(4, 4), nn.Linear(4, 4)))
    out = model(_batch())
    decay = sum(parameter.pow(2).sum() for parameter in model.parameters())  # cause
    (out.sum() + decay).backward()
