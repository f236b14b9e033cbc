"""Judge a repaired training loop by what it does to the weights."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradclinic.course.check.outcome import STUCK, attempt
from gradclinic.course.check.shortcuts import WHY, watching
from gradclinic.course.check.verdict import Verdict
from gradclinic.ranks import post

Setup = Callable[..., tuple[nn.Module, Any]]
Goal = Callable[[Any, Any], Iterable[Mapping[nn.Module, Tensor]]]


Updates = dict[str, Tensor]  # how far each parameter moved
APART = "the ranks disagree"


def repair(
    train: Callable[[Any, Any], Any],
    setup: Setup,
    goal: Goal,
    *,
    lr: float = 0.1,
    ranks: int = 0,
    wrapped: bool = False,
    max_all_reduces: int | None = None,
    timeout: float = 20,
) -> Verdict:
    """Does `train(model, batches)` move every weight as plain SGD towards `goal` would?

    `setup()`, or `setup(rank)` with ranks, returns a fresh `(model, batches)`. `goal(model, batches)`
    yields, for each step, which loss trains which module: `{module: loss}`. The reference takes those
    gradients with `torch.autograd.grad` and averages them over ranks itself, with no wrapper.
    `wrapped` also requires that training goes through a DataParallel or DDP wrapper.
    """
    reference = attempt(partial(_updates, partial(_descend, goal, lr), setup), ranks, timeout)
    if reference.failure or not any(update.any() for update in reference.values[0].values()):
        fault = reference.failure or "it trains nothing"
        return Verdict(False, f"the given set-up or goal is broken ({fault}). Undo your edits to it.")

    notes: list[tuple[set[str], int]] = []
    watched = partial(_watched, train, post if ranks else notes.append)
    run = attempt(partial(_updates, watched, setup), ranks, timeout)
    notes += run.posts
    seen = {name for names, _ in notes for name in names}

    def refuse(reason: str, table: Iterable[tuple[str, ...]], suspects: set[str]) -> Verdict:
        return Verdict(False, reason, tuple(table), tuple(WHY[name] for name in WHY if name in suspects))

    # A detach, or a submodule called directly, is often right. Mention them only where they may be the fault.
    options = seen - {"detach", "bypass"}
    if run.failure:
        reason = "a rank got stuck or died." if run.failure == STUCK else "training raised an error."
        return refuse(reason, [("expected", "actual"), ("runs", run.failure)], options)
    expected, actual = reference.values[0], run.values
    if rows := [row for name in expected if (row := _difference(name, expected[name], actual))]:
        apart = any(row[-1] == APART for row in rows)
        suspects = options | (seen & {"bypass"} if apart else set())
        if not (suspects or apart or wrapped):
            suspects = seen & {"detach"}
        headings = ("parameter", "expected to move", "moved", "")
        return refuse("it runs, but the weights do not move as the goal says.", [headings, *rows], suspects)
    if wrapped and "bypass" in seen:
        table = [("expected", "actual"), ("through the wrapper", "around it")]
        return refuse("the weights are right, but the work was not shared out.", table, {"bypass"})
    all_reduces = max(count for _, count in notes)
    if max_all_reduces is not None and all_reduces > max_all_reduces:
        table = [("expected all-reduces", "actual"), (f"at most {max_all_reduces}", str(all_reduces))]
        return refuse("the weights are right, but the ranks talk more than they need to.", table, set())
    return Verdict(True, f"every weight moved as the goal says{', alike on every rank' if ranks else ''}.")


def _updates(train: Callable[[Any, Any], Any], setup: Setup, *rank: int) -> Updates:
    model, batches = setup(*rank)
    before = {name: p.detach().cpu().clone() for name, p in model.named_parameters()}
    train(model, batches)
    after = dict(model.named_parameters())
    return {name: after[name].detach().cpu() - start for name, start in before.items()}


def _watched(
    train: Callable[[Any, Any], Any], tell: Callable[[Any], None], model: nn.Module, batches: Any
) -> None:
    with watching(model) as watcher:
        try:
            train(model, batches)
        finally:
            tell((watcher.seen, watcher.all_reduces))


def _descend(goal: Goal, lr: float, model: nn.Module, batches: Any) -> None:
    for losses in goal(model, batches):
        steps: list[tuple[Tensor, Tensor]] = []
        for module, loss in losses.items():
            parameters = [p for p in module.parameters() if p.requires_grad]
            gradients = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
            steps += zip(parameters, gradients, strict=True)
        with torch.no_grad():
            for parameter, gradient in steps:
                if dist.is_initialized():
                    gradient = gradient.contiguous() / dist.get_world_size()
                    dist.all_reduce(gradient)
                parameter -= lr * gradient


def _difference(name: str, expected: Tensor, ranks: Iterable[Updates]) -> tuple[str, ...] | None:
    """A row of the table if this parameter went wrong."""

    def close(a: Tensor, b: Tensor) -> bool:
        return a.shape == b.shape and bool((a - b).norm() <= 1e-6 + 1e-4 * b.norm())

    first, *others = (updates[name] for updates in ranks)
    if not first.isfinite().all():
        fault = "became NaN or infinite"
    elif not all(close(other, first) for other in others):
        fault = APART
    elif close(first, expected):
        return None
    elif not first.any():
        fault = "was not trained"
    elif not expected.any():
        fault = "should not be trained"
    elif first.numel() > 1 and close(first * (ratio := expected.norm() / first.norm()), expected):
        fault = f"right direction, {1 / ratio:.3g} times as far"
    else:
        share = (first - expected).norm() / expected.norm()
        fault = f"ends {f'{share:.0%}' if share >= 0.01 else 'under 1%'} off target"
    return name, f"{expected.norm():.3f}", f"{first.norm():.3f}", fault
