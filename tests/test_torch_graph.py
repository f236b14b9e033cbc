"""Each test names a private part of torch that the pictures rely on."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradclinic import DataParallel
from gradclinic import _torch_graph as _torch
from gradclinic.ranks import run_ranks


def test_nodes_list_their_saved_tensors_under_raw_saved():
    w = torch.ones(2, requires_grad=True)
    node = (w * w).grad_fn
    assert _torch.saved_names(type(node)) == ("other", "self")
    slot = _torch.saved_slots(node, "self")
    assert _torch.unpack_saved(node, "self", slot, None) is w
    assert not _torch.SLOTS_ARE_OPEN or _torch.slot_data(slot).data_ptr() == w.data_ptr()


def test_slots_are_open_in_every_tested_release_after_2_8():
    assert _torch.SLOTS_ARE_OPEN or torch.__version__ < "2.13"


def test_an_unpack_hook_is_noticed_before_it_runs():
    calls = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t], lambda held: calls.append(1) or held[0]):
        node = torch.ones(2, requires_grad=True).sin().grad_fn
    with pytest.raises(_torch.PackedError):
        _torch.unpack_saved(node, "self", _torch.saved_slots(node, "self"), None)
    assert calls == []


def test_version_counts_in_place_writes():
    assert _torch.tensor_version(torch.ones(2).add_(1).mul_(2)) == 2


def test_input_metadata_holds_the_shapes_of_the_forward_outputs():
    first, _ = torch.ones(5, 2, requires_grad=True).split(3)
    assert _torch.output_shapes(first.grad_fn) == ((3, 2), (2, 2))


def test_sequence_numbers_grow():
    w = torch.ones(2, requires_grad=True)
    assert _torch.creation_order(w.sin().grad_fn) < _torch.creation_order(w.cos().grad_fn)


def test_replication_adds_only_the_known_attributes():
    module = nn.Linear(1, 1)
    replica = DataParallel(module).replicate(module, [0, 1])[0]
    assert vars(replica).keys() - vars(module).keys() == {"weight", "bias", *_torch.REPLICA_ATTRIBUTES}


def test_ddp_has_the_methods_that_the_timeline_wraps():
    assert callable(getattr(DistributedDataParallel, _torch.DDP_PRE_FORWARD))
    assert callable(getattr(DistributedDataParallel, _torch.DDP_SYNC_BUFFERS))


def test_ddp_shows_its_buckets_and_the_dispatcher_sees_its_collectives():
    def step(rank):
        ddp, seen = DistributedDataParallel(nn.Linear(2, 1)), []
        with _torch.watch_collectives(lambda op, tensors: seen.append((op, tensors[0].numel()))):
            ddp(torch.ones(1, 2)).sum().backward()
            dist.broadcast(torch.ones(5), 0)
        with ddp.no_sync():
            syncs = _torch.ddp_will_sync(ddp)
        sizes = [sorted(p.numel() for p in bucket) for bucket in _torch.ddp_buckets(ddp)]
        return seen, sizes, syncs, _torch.ddp_will_sync(ddp)

    assert run_ranks(step, backend="gloo")[0] == (
        [("all-reduce", 3), ("broadcast", 5)],
        [[1, 2]],
        False,
        True,
    )
