"""Time `draw` beside torchviz, from a tensor to SVG, at one size and at ten times that size.

usage: python benchmarks/draw.py

Each figure is the median of three runs, or of as many as start within 15 s.
Both tools are laid out by the same Graphviz, in a child process.
"""

import statistics
import time

import torch
import torchviz
from torch import nn

from gradclinic import draw
from gradclinic.graph import picture
from gradclinic.graph.nodes import walk


def encoder(layers):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), layers)
    return model(torch.ones(2, 5, 16)).sum(), model


def rnn(steps):
    cell, state = nn.RNNCell(4, 4), None
    for _ in range(steps):
        state = cell(torch.ones(1, 4), state)
    return state.sum(), cell


def with_draw(loss, model):
    return draw(loss, model).svg


def with_torchviz(loss, model):
    # Past `draw`'s limit on size, so as to see what the unfolded graph costs.
    return picture.Picture(torchviz.make_dot(loss, dict(model.named_parameters())).source, "", "").svg


def measure(tool, loss, model):
    """Table cells: boxes drawn and seconds taken."""
    seconds = []
    while len(seconds) < 3 and sum(seconds) < 15:
        start = time.perf_counter()
        try:
            svg = tool(loss, model)
        except RecursionError:
            return "", "RecursionError"
        except TimeoutError:
            return "", f"over {picture.LAYOUT_SECONDS}"
        seconds.append(time.perf_counter() - start)
    boxes = svg.count('class="node"')
    return f"{boxes:,}", f"{statistics.median(seconds):.2f}"


if __name__ == "__main__":
    print("| graph | autograd nodes | draw: boxes | draw: s | torchviz: boxes | torchviz: s |")
    print("|---|--:|--:|--:|--:|--:|")
    cases = [(f"TransformerEncoder, {n} layers", encoder, n) for n in (12, 120)]
    cases += [(f"RNNCell, {n:,} steps", rnn, n) for n in (50, 500, 5_000, 50_000)]
    for name, build, size in cases:
        loss, model = build(size)
        nodes = sum(1 for _ in walk([loss.grad_fn]))
        cells = [name, f"{nodes:,}", *measure(with_draw, loss, model), *measure(with_torchviz, loss, model)]
        print(f"| {' | '.join(cells)} |", flush=True)
