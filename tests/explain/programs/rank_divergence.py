import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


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


def the_unwrapped_name_is_trained(rank):
    """went round the DDP wrapper"""
    model = _mlp()
    wrapped = DDP(model)
    optimizer = _sgd(wrapped)
    for _ in range(2):
        loss = model(_batch()).sum()  # cause
        loss.backward()  # cause
        optimizer.step()


def the_wrapper_is_thrown_away(rank):
    model = DDP(_mlp()).module
    loss = model(_batch()).sum()  # cause
    loss.backward()  # cause
    _sgd(model).step()


def updated_by_hand_through_data(rank):
    model = DDP(_mlp())
    loss = model.module(_batch()).sum()  # cause
    loss.backward()  # cause
    dist.all_reduce(loss.detach())
    for parameter in model.parameters():
        parameter.data -= 0.1 * parameter.grad


def always_under_no_sync(rank):
    """no_sync"""
    model = DDP(_mlp())
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    with model.no_sync():
        loss = model(_batch()).pow(2).sum()  # cause
    loss.backward()  # cause
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def last_short_window_is_never_synced(rank):
    model = DDP(_mlp())
    optimizer = _sgd(model)
    for step in range(1, 6):
        with contextlib.nullcontext() if step % 2 == 0 else model.no_sync():
            loss = model(_batch()).sum()  # cause
            loss.backward()  # cause
        if step % 2 == 0 or step == 5:
            optimizer.step()
            optimizer.zero_grad()


def two_forwards_then_two_backwards(rank):
    """came after DDP had finished"""
    model = DDP(_mlp())
    real, fake = model(_batch()).sum(), model(_batch()).sum()
    real.backward()
    fake.backward()  # cause
    _sgd(model).step()


def second_backward_with_a_static_graph(rank):
    model = DDP(_mlp(), static_graph=True)
    optimizer = _sgd(model)
    for _ in range(3):
        main = model(_batch()).sum()
        extra = model.module[2](torch.randn(6, 8)).sum()  # cause
        main.backward()
        extra.backward()  # cause
        optimizer.step()


def unfrozen_after_wrapping(rank):
    """`0.bias` and `0.weight`: DDP knows only"""
    model = _mlp()
    model[0].requires_grad_(False)
    wrapped = DDP(model)
    model[0].requires_grad_(True)
    loss = wrapped(_batch()).sum()  # cause
    loss.backward()  # cause
    _sgd(model).step()


def criterion_with_weights_left_outside(rank):
    """`head.weight`"""
    torch.manual_seed(0)
    model, head = DDP(_mlp(4)), nn.Linear(4, 1, bias=False)
    torch.manual_seed(rank)
    loss = head(model(_batch())).sum()  # cause
    loss.backward()  # cause
    _sgd(model, head).step()


def drift_measured_with_a_collective(rank):
    model = DDP(_mlp())
    optimizer = _sgd(model)
    for _ in range(2):
        loss = model.module(_batch()).sum()  # cause
        loss.backward()  # cause
        optimizer.step()
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        dist.all_gather([torch.empty_like(flat) for _ in range(2)], flat)
        dist.all_reduce(flat)


def an_extra_step_on_one_rank(rank):
    """came after DDP had finished"""
    model = DDP(_mlp())
    optimizer = _sgd(model)
    for step in range(3):
        optimizer.zero_grad()
        model(_batch()).sum().backward()
        if rank == 0 and step == 1:
            loss = model.module(_batch()).sum()  # cause
            loss.backward()  # cause
        optimizer.step()


def loaded_on_one_rank_after_wrapping(rank):
    """although their gradients were averaged"""
    model = DDP(_mlp())
    if rank == 0:
        model.module.load_state_dict(_mlp().state_dict())  # cause
    optimizer = _sgd(model)
    for _ in range(3):
        model(_batch()).sum().backward()
        optimizer.step()


def learning_rate_lowered_on_one_rank(rank):
    model = DDP(_mlp())
    optimizer = _sgd(model)
    for step in range(20):
        optimizer.zero_grad()
        model(_batch()).mean().backward()
        optimizer.step()  # cause
        if rank == 0 and step == 9:
            optimizer.param_groups[0]["lr"] /= 10


def gradients_from_autograd_grad(rank):
    """only what `backward()` leaves"""
    model = DDP(_mlp())
    for _ in range(2):
        gradients = torch.autograd.grad(model(_batch()).sum(), list(model.parameters()))  # cause
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        _sgd(model).step()


def head_replaced_after_wrapping(rank):
    """`head.weight`"""

    class Net(nn.Linear):
        def forward(self, x):
            return self.head(super().forward(x))  # cause

    model = DDP(Net(4, 4))
    model.module.head = nn.Linear(4, 1)
    model(_batch()).sum().backward()  # cause
    _sgd(model).step()
