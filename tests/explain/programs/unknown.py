import torch
from torch import nn

import gradclinic


def shapes_do_not_match():
    """cannot tell"""
    nn.Linear(4, 2)(torch.ones(3))


def backward_on_a_vector():
    nn.Linear(4, 2)(torch.ones(4)).backward()


def a_typo_on_a_wrapper():
    return nn.DataParallel(nn.Linear(4, 2)).wieght


def keys_of_another_model():
    nn.Linear(4, 2).load_state_dict(nn.Sequential(nn.Linear(4, 2)).state_dict())


def after_an_autograd_error_that_was_handled():
    """Note: torch raised an error"""
    y = torch.ones(2, requires_grad=True).exp().sum()
    y.backward()
    try:
        y.backward()
    except RuntimeError:
        y = None
    return y + 1


def after_a_harmless_assignment_on_a_replica():
    class Net(nn.Linear):
        def forward(self, x):
            self.scratch = super().forward(x)
            return self.scratch

    gradclinic.DataParallel(Net(2, 2))(torch.ones(4, 2))
    return None + 1


def one_rank_raises_while_the_other_waits(rank):
    """ValueError"""
    if rank == 1:
        raise ValueError("bad batch")
    torch.distributed.barrier()


def one_rank_is_killed(rank):
    if rank == 1:
        __import__("os").abort()
    torch.distributed.barrier()
