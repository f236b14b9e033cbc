import graphlib
import random
import re

import pytest
import torch
from torch import nn

from gradclinic import draw


def boxes(picture):
    return [line for line in picture.text.splitlines() if line[0].isdigit()]


def titled(picture, title):
    return [box for box in boxes(picture) if box.partition(": ")[2].startswith(title)]


def nodes_in(picture):
    """How many autograd nodes the boxes account for, which folding must never change."""
    folded = [re.search(r"\| ([\d,]+) nodes?\b", box) for box in boxes(picture)]
    return sum(int(match[1].replace(",", "")) for match in folded if match)


@pytest.fixture
def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 12)


def encode(encoder):
    return encoder(torch.ones(1, 3, 8)).sum()


def unroll(cell, steps):
    states = [None]
    for _ in range(steps):
        states.append(cell(torch.ones(1, 2), states[-1]))
    return states


def test_twelve_layers_roll_up_into_one_box(encoder):
    picture = draw(encode(encoder), encoder)
    assert len(boxes(picture)) == 3
    assert "layers.0 … layers.11" in titled(picture, "TransformerEncoderLayer ×12")[0]
    assert f"{nodes_in(picture) + 1} nodes" in picture.alt and "144 leaves" in picture.text


def test_repeats_roll_up_without_a_model(encoder):
    picture = draw(encode(encoder))
    assert len(boxes(picture)) <= 60 and re.search("×1[12]", picture.text)


def test_each_depth_opens_one_more_level(encoder):
    pictures = [draw(encode(encoder), encoder, depth) for depth in range(4)]
    assert len(titled(pictures[0], "TransformerEncoder ")) == 1
    assert len(titled(pictures[1], "TransformerEncoderLayer ×12")) == 1
    assert pictures[2].text.count(": TransformerEncoderLayer") == 12
    assert pictures[3].text.count("self_attn: MultiheadAttention") == 12


def test_too_large_a_picture_is_refused_with_advice(encoder):
    with pytest.raises(ValueError, match=r"limit is 500\. Lower depth"):
        draw(encode(encoder), encoder, depth=9)
    with pytest.raises(ValueError, match="fewer outputs"):
        draw(unroll(nn.RNNCell(2, 2), 600))


def test_the_way_to_a_stale_node_stays_open(encoder):
    loss = encode(encoder)
    with torch.no_grad():
        encoder.layers[5].linear1.weight.add_(1)
    for depth in (None, 0):
        picture = draw(loss, encoder, depth)
        (broken,) = titled(picture, "AddmmBackward0")
        assert "in layers.5.linear1" in broken and "▲ mat2 = layers.5.linear1.weight" in broken
        assert titled(picture, "TransformerEncoderLayer ×5") and titled(picture, "TransformerEncoderLayer ×6")
        assert len(boxes(picture)) <= 60


def test_a_model_that_is_stale_or_freed_throughout_stays_small(encoder):
    loss = encode(encoder)
    loss.backward(retain_graph=True)
    torch.optim.SGD(encoder.parameters(), lr=0.1).step()
    stale = draw(loss, encoder)
    assert len(boxes(stale)) <= 60 and "would fail at NativeLayerNormBackward0" in stale.alt
    assert re.search(r"▲ \d+ stale", titled(stale, "TransformerEncoderLayer ×11")[0])
    loss = encode(encoder)
    loss.backward()
    assert len(boxes(draw(loss, encoder))) <= 60


def test_a_model_called_twice_bundles_the_leaves_that_both_calls_use(encoder):
    picture = draw(encode(encoder).sin() + encode(encoder).cos(), encoder)
    assert len(titled(picture, "TransformerEncoderLayer ×12")) == 2
    assert len(titled(picture, "144 leaves")) == 1


def test_an_rnn_of_5000_steps_is_one_box():
    cell = nn.RNNCell(2, 2)
    picture = draw(unroll(cell, 5000)[-1].sum(), cell)
    assert len(boxes(picture)) == 3 and titled(picture, "RNNCell ×5,000")


def test_a_long_repeat_opens_only_at_its_ends():
    cell = nn.RNNCell(2, 2)
    picture = draw(unroll(cell, 300)[-1].sum(), cell, depth=5)
    assert titled(picture, "RNNCell ×298") and len(titled(picture, "TanhBackward0")) == 2


def test_a_carried_state_shows_where_the_freed_part_begins():
    cell = nn.RNNCell(2, 2)
    state = unroll(cell, 100)[-1]
    state.sum().backward()
    for _ in range(100):
        state = cell(torch.ones(1, 2), state)
    picture = draw(state.sum(), cell)
    assert "would fail at TanhBackward0 (result freed)" in picture.alt
    assert "live" in titled(picture, "RNNCell ×100")[0] and "live" not in titled(picture, "RNNCell ×99")[0]


def test_a_loss_between_two_calls_of_a_module_is_not_folded_into_it():
    critic = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
    picture = draw(critic(torch.ones(2)).sigmoid() - critic(torch.zeros(2)), {"critic": critic}, depth=0)
    assert len(titled(picture, "critic: Sequential")) == 2 and titled(picture, "SigmoidBackward0")


@pytest.mark.parametrize("seed", range(12))
def test_a_graph_with_no_pattern_still_folds_to_60_boxes_without_a_cycle(seed):
    rng = random.Random(seed)
    layers = nn.ModuleList(
        rng.choice([nn.Linear(2, 2), nn.LayerNorm(2)]) for _ in range(rng.randrange(1, 80))
    )
    tensors = [layers[0](torch.ones(1, 2))]
    for _ in range(300):
        op = rng.choice([torch.sin, torch.tanh, rng.choice(layers), lambda h: h * rng.choice(tensors)])
        tensors.append(op(tensors[-1]))
    for tensor in rng.sample(tensors, seed % 4):
        tensor.detach().add_(1)
    picture = draw(tensors[-1], layers if seed % 2 else None)
    assert len(boxes(picture)) <= 60
    order = graphlib.TopologicalSorter()
    for source, target in re.findall(r"n(\d+) -> n(\d+)", picture.dot):
        order.add(target, source)
    assert len(list(order.static_order())) == len(boxes(picture))
