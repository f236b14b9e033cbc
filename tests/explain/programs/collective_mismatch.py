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


def barrier_on_one_rank(rank):
    """rank 0 ran barrier"""
    if rank == 0:
        dist.barrier()  # cause


def an_extra_barrier_pairs_with_the_last_one(rank):
    if rank == 0:
        dist.barrier()  # cause
    dist.barrier()  # cause


def barriers_on_different_lines_long_before(rank):
    if rank == 0:
        dist.barrier()
    else:
        dist.barrier()
    dist.all_reduce(torch.ones(1))
    if rank == 1:
        dist.all_reduce(torch.ones(1))  # cause


def different_sizes(rank):
    """different sizes"""
    dist.all_reduce(torch.ones(4 + 400 * rank))  # cause


def ragged_all_gather(rank):
    mine = torch.ones(3 + rank)
    dist.all_gather([torch.empty_like(mine) for _ in range(2)], mine)  # cause


def different_order(rank):
    small, large = torch.ones(2), torch.ones(200)
    if rank == 0:
        dist.all_reduce(small)  # cause
    dist.all_reduce(large)  # cause
    if rank == 1:
        dist.all_reduce(small)


def objects_gathered_on_one_rank(rank):
    """all_gather_object"""
    if rank == 0:
        dist.all_gather_object([None, None], {"accuracy": 1})  # cause


def broadcast_only_by_the_receiver(rank):
    def share(value):
        dist.broadcast(value, 0)  # cause

    if rank == 1:
        share(torch.ones(1))  # cause


def one_rank_stops_early(rank):
    """model.join()"""
    model = DDP(_mlp())
    for step in range(5):
        if rank == 1 and step == 3:
            break
        model(_batch()).sum().backward()  # cause


def one_rank_skips_a_bad_batch(rank):
    model = DDP(_mlp())
    for step in range(4):
        loss = model(_batch()).sum()
        if not (rank == 1 and step == 2):
            loss.backward()  # cause
        dist.all_reduce(loss.detach())  # cause


def one_batch_against_two(rank):
    model = DDP(_mlp())
    for _ in range(1 + rank):
        loss = model(_batch()).sum()  # cause
        loss.backward()


def evaluation_through_the_wrapper_on_one_rank(rank):
    """model.module"""
    model = DDP(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    for _ in range(2):
        model(_batch()).sum().backward()
    if rank == 0:
        with torch.no_grad():
            model.eval()(_batch())  # cause


def no_sync_on_one_rank(rank):
    model = DDP(_mlp())
    with model.no_sync() if rank else contextlib.nullcontext():
        model(_batch()).sum().backward()  # cause


def different_models(rank):
    """same model"""
    DDP(nn.Sequential(*[nn.Linear(4, 4) for _ in range(1 + rank)]))  # cause


def in_a_group_of_its_own(rank):
    group = dist.new_group([0, 1])
    dist.barrier()
    if rank == 0:
        dist.all_reduce(torch.ones(1), group=group)  # cause


def after_a_join(rank):
    model = DDP(_mlp())
    with model.join():
        for _ in range(2 + rank):
            model(_batch()).sum().backward()
    if rank == 1:
        dist.barrier()  # cause


def each_rank_names_itself_the_source(rank):
    """sources"""
    dist.broadcast(torch.ones(2), src=rank)  # cause


def waiting_in_different_groups(rank):
    """equally often"""
    group = dist.new_group([0, 1])
    for _ in range(1 + rank):
        dist.all_reduce(torch.ones(1), group=group)  # cause
    dist.barrier()  # cause
