"""The picture of a loss whose backward has failed under `explain`."""

import contextlib
import gc
import random
import re
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradclinic import draw, explain
from gradclinic.graph.names import name_outputs
from gradclinic.graph.nodes import walk
from gradclinic.graph.read import key_of, read_graph

FAILED, EARLIER = "backward failed here", "freed by an earlier backward"


@contextlib.contextmanager
def failing(match="a second time"):
    with pytest.raises(RuntimeError, match=match), explain():
        yield


def marked(picture, mark):
    """The titles of the boxes that carry this mark."""
    return [line.split()[1] for line in picture.text.splitlines()[1:] if f"| {mark}" in line]


def leaf():
    return torch.ones(2, requires_grad=True)


@pytest.mark.parametrize("backward", [lambda loss: loss.backward(), lambda loss: (loss / 4).backward()])
def test_the_same_loss_twice_differs_from_a_finished_one(backward):
    with failing():
        finished, twice = leaf().exp().sin().sum(), leaf().exp().sin().sum()
        for loss in (finished, twice, twice):
            backward(loss)
    picture = draw(twice)
    assert marked(picture, FAILED) == ["SinBackward0"]
    assert marked(picture, EARLIER) == ["ExpBackward0", "SinBackward0", "SumBackward0"]
    assert "failed at SinBackward0 (self freed). An earlier backward had freed 3" in picture.alt
    assert all(words in picture.svg for words in (FAILED, EARLIER, "the node that raised", "found it freed"))
    assert draw(finished).alt == "Autograd graph of output: 3 nodes. Saved tensors: 2 freed."


@pytest.mark.parametrize("recorded_from", ["forward", "first backward", "second backward"])
def test_of_two_losses_on_one_trunk_only_the_one_that_failed_is_marked(recorded_from):
    def recording(*starts):
        return explain() if recorded_from in starts else contextlib.nullcontext()

    with recording("forward"):
        trunk = (leaf() + 1).tanh()
        first, second = trunk.sum(), trunk.sigmoid().sum()
    with recording("forward", "first backward"):
        first.backward()
    before = draw(first).dot
    with failing():
        second.backward()
    assert draw(first).dot == before
    for picture in (draw({"second": second}), draw({"first": first, "second": second})):
        # The failed backward freed the sigmoid itself, on its way.
        assert marked(picture, EARLIER) == ["AddBackward0", "TanhBackward0"]
        assert re.findall("Backward from .*? at [A-Za-z]+", picture.alt) == [
            "Backward from second failed at TanhBackward"
        ]


@pytest.mark.parametrize("depth", [None, 0, 2])
def test_a_carried_state_folds_into_an_old_and_a_new_part(depth):
    cell, state = nn.RNNCell(2, 2), None
    with failing():
        for _ in range(2):
            for _ in range(40):
                state = cell(torch.ones(1, 2), state)
            loss = state.sum()
            loss.backward()
    picture = draw(loss, cell, depth)
    assert marked(picture, FAILED) == ["TanhBackward0"] and "partly" not in picture.text
    old, new = (line for line in picture.text.splitlines() if re.search(r"RNNCell ×\d", line))
    assert EARLIER in old and EARLIER not in new


def test_the_node_that_met_an_overwritten_tensor_is_marked():
    with failing("inplace"):
        hidden = leaf().exp()
        hidden += 1
        loss = hidden.sin().sum()
        loss.backward()
    picture = draw(loss)
    assert "failed at ExpBackward0 (result [2], stale: saved at v0, now v1)" in picture.alt
    assert "earlier" not in picture.text and "would fail" not in picture.alt


def test_a_failure_inside_a_reentrant_checkpoint_is_marked_on_the_checkpoint():
    with failing():
        outside = leaf().exp()
        outside.sum().backward()
        loss = checkpoint(lambda x: x * outside, leaf(), use_reentrant=True).sin().sum()
        loss.backward()
    assert marked(draw(loss), FAILED) == ["CheckpointFunctionBackward"]


@pytest.mark.parametrize("seed", range(40))
def test_the_marks_are_on_the_nodes_that_really_ran_and_raised(seed):
    rng, ran = random.Random(seed), []
    with contextlib.suppress(RuntimeError), explain() as report:
        tensors = [leaf() + 1]
        for _ in range(rng.randrange(3, 12)):
            op = rng.choice([torch.mul, torch.add, lambda a, b: a.sin(), lambda a, b: a.tanh()])
            tensors.append(op(rng.choice(tensors), rng.choice(tensors)))
        loss = tensors[-1].sin().sum()
        for node in walk([loss.grad_fn]):
            key = key_of(node)
            node.register_prehook(lambda _, key=key: ran.append(key))
        rng.choice(tensors).sum().backward()
        first_pass = {key for key in ran if key >= 0}  # leaves have negative keys
        if rng.random() < 0.3:
            rng.choice(tensors).detach().add_(1)
        loss.backward()
    nodes = read_graph(list(name_outputs(loss)), []).nodes
    if report.error is None:
        assert nodes[-1].failed_at is None and "failed" not in draw(loss).text
    else:
        assert nodes[nodes[-1].failed_at].key == ran[-1]
        assert {node.key for node in nodes if node.freed_earlier} == first_pass


def test_the_marks_keep_nothing_alive():
    with failing():
        weight = leaf()
        loss = weight.sin().sum()
        loss.backward()
        loss.backward()
    reference = weakref.ref(weight)
    del weight, loss
    gc.collect()
    assert reference() is None
