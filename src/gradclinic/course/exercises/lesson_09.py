"""The capstone's exercises."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from gradclinic.course.check.reference import Given, Steps, mean_over_ranks
from gradclinic.course.check.training import Repair


def language_model() -> Given:
    torch.manual_seed(0)
    model = nn.ModuleDict({"embed": nn.Embedding(12, 8), "gru": nn.GRU(8, 16), "readout": nn.Linear(16, 12)})
    text = torch.randint(12, (41,))
    return model, list(zip(text[:-1].split(10), text[1:].split(10), strict=True))


def window_by_window(model: Any, loader: Any, remembers: bool = True) -> Steps:
    memory = torch.zeros(1, 16)
    history = []
    for tokens, following in loader:
        features, state = model.gru(model.embed(tokens), memory)
        memory = state.detach() if remembers else memory
        loss = F.cross_entropy(model.readout(features), following)
        history.append(loss.item())
        yield {model: loss}
    return history


def gan() -> Given:
    torch.manual_seed(0)
    generator = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
    discriminator = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
    loader = [(torch.randn(32, 4), torch.randn(32, 2) + 2) for _ in range(4)]
    return nn.ModuleDict({"generator": generator, "discriminator": discriminator}), loader


def in_turns(model: Any, loader: Any, at_once: bool = False) -> Steps:
    def loss_of(samples: torch.Tensor, label: float) -> torch.Tensor:
        scores = model.discriminator(samples)
        return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))

    for noise, real in loader:
        first = {model.discriminator: loss_of(real, 1) + loss_of(model.generator(noise), 0)}
        if at_once:
            yield first | {model.generator: loss_of(model.generator(noise), 1)}
        else:
            yield first
            yield {model.generator: loss_of(model.generator(noise), 1)}


def force_field() -> Given:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 16), nn.SiLU(), nn.Linear(16, 1))
    return model, [(x, 0.5 * x.pow(2).sum(dim=1, keepdim=True), -x) for x in torch.randn(4, 32, 3)]


def energies_and_forces(model: Any, loader: Any, force_weight: float = 1) -> Steps:
    for positions, energies, forces in loader:
        positions = positions.clone().requires_grad_()
        predicted = model(positions)
        (slopes,) = torch.autograd.grad(predicted.sum(), positions, create_graph=True)
        yield {model: F.mse_loss(predicted, energies) + force_weight * F.mse_loss(-slopes, forces)}


def shared_block(rank: int) -> Given:
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))
    parts = nn.ModuleDict({"stem": nn.Linear(4, 8), "block": block, "readout": nn.Linear(8, 1)})
    return parts, [(inputs, inputs[:, :1]) for inputs in torch.randn(2, 3, 16, 4)[rank]]


def refine_three_times(parts: Any, loader: Any) -> Steps:
    for inputs, targets in loader:
        hidden = parts.stem(inputs)
        for _ in range(3):
            hidden = hidden + parts.block(hidden)
        yield {parts: F.mse_loss(parts.readout(hidden), targets)}


def forecaster() -> Given:
    torch.manual_seed(0)
    parts = nn.ModuleDict({"cell": nn.GRUCell(1, 8), "readout": nn.Linear(8, 1)})
    series = torch.randn(6, 16, 1).cumsum(dim=0)
    return parts, list(pairwise(series))


def carry_the_state(parts: Any, loader: Any) -> Steps:
    memory = None
    for now, following in loader:
        state = parts.cell(now, memory)
        memory = state.detach()
        yield {parts: F.mse_loss(parts.readout(state), following)}


def classifier(rank: int) -> Given:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))
    return network, [(inputs, inputs[:, :3].argmax(dim=1)) for inputs in torch.randn(2, 4, 16, 6)[rank]]


def log_the_last_loss(network: Any, loader: Any) -> Steps:
    log = []
    for step, (inputs, labels) in enumerate(loader, start=1):
        loss = F.cross_entropy(network(inputs), labels)
        if step == len(loader):
            log.append(mean_over_ranks(loss).item())
        yield {network: loss}
    return log


def policy(rank: int) -> Given:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3))
    return network, [(states, states[:, :3]) for states in torch.randn(2, 4, 16, 6)[rank]]


def expected_reward(network: Any, loader: Any, allowed: int = 2) -> Steps:
    for states, rewards in loader:
        chances = network(states)[:, :allowed].softmax(dim=1)
        yield {network: -(chances * rewards[:, :allowed]).sum(dim=1).mean()}


EXERCISES = {
    "9.1": Repair(
        language_model,
        window_by_window,
        returns="the loss of each window",
        near_misses={
            "Each window starts with no memory of the last.": partial(window_by_window, remembers=False)
        },
    ),
    "9.2": Repair(
        gan,
        in_turns,
        tells_overwrites=False,
        near_misses={
            "The generator learns from the discriminator as it was before its step.": partial(
                in_turns, at_once=True
            )
        },
    ),
    "9.3": Repair(
        force_field,
        energies_and_forces,
        near_misses={"Only the energies train the model.": partial(energies_and_forces, force_weight=0)},
    ),
    "9.4": Repair(shared_block, refine_three_times, ranks=2, checkpointed="block.0"),
    "9.5": Repair(forecaster, carry_the_state, wrapped=True),
    "9.6": Repair(
        classifier, log_the_last_loss, ranks=2, timeout=5, returns="rank 0's log of the ranks' mean loss"
    ),
    "9.7": Repair(
        policy,
        expected_reward,
        ranks=2,
        near_misses={"The forbidden action still gets its share.": partial(expected_reward, allowed=3)},
    ),
}
