"""The private torch names behind `gradclinic.ranks` still mean what it assumes."""

import sys

import torch
import torch.distributed as dist

from gradclinic import _torch_ranks as _torch
from gradclinic import run_ranks


def test_a_rank_needs_no_slow_import_for_its_first_training_step():
    def newly_imported(rank):
        before = set(sys.modules)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(1)).backward()
        optimizer.step()
        return sorted(set(sys.modules) - before)

    assert len(run_ranks(newly_imported, 1, backend="gloo")[0]) < 10


def test_live_process_groups_has_the_default_group_and_new_ones():
    def compare(rank):
        extra = dist.new_group([0])
        return _torch.live_process_groups() == [dist.group.WORLD, extra]

    assert run_ranks(compare, 1, backend="gloo") == [True]


def test_print_options_restore_how_tensors_print():
    before = _torch.print_options()
    torch.set_printoptions(precision=1)
    try:
        assert _torch.print_options() == before | {"precision": 1}
    finally:
        torch.set_printoptions(**before)
    assert str(torch.tensor(0.125)) == "tensor(0.1250)"
