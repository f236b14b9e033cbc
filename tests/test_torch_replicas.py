import torch
from torch import nn

from gradclinic import _torch_replicas as _torch


def test_replicate_still_copies_through_its_broadcast_helper():
    marker = torch.ones(1, 1)
    replicate = _torch.replicate_using(lambda tensors, devices, detach: [[marker] * len(tensors)])
    assert replicate(nn.Linear(1, 1), [0])[0].weight is marker


def test_scatter_and_gather_still_go_through_their_functions():
    scatter = _torch.scatter_using(lambda devices, sizes, dim, tensor: ["a", "b"])
    assert scatter((torch.ones(2),), {}, [0, 1])[0] == (("a",), ("b",))
    assert _torch.gather_using(lambda device, dim, *parts: len(parts))([torch.ones(1)] * 2, 0) == 2
