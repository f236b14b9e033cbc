"""The ways in which training can go wrong in silence when `--keep` carries it on to the next cell."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradclinic.ranks.fingerprint import fingerprint
from gradclinic.ranks.outcome import name_ranks

_kept_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def fingerprints(variables: Mapping[str, Any]) -> dict[str, str]:
    """A digest of each parameter in these variables. Buffers are left out, as ranks' may rightly differ."""
    digests, seen = {}, set()
    # Optimizers go last, because a module has better names for the same parameters.
    for variable, value in sorted(variables.items(), key=lambda item: isinstance(item[1], Optimizer)):
        for name, parameter in _parameters(variable, value).items():
            is_whole = type(parameter) in (nn.Parameter, Tensor)  # not a shard, nor still to be initialised
            if is_whole and id(parameter) not in seen:
                seen.add(id(parameter))
                digests[name] = fingerprint(parameter)
    return digests


def drew_default_random_numbers(rank: int) -> bool:
    """Whether this rank used random numbers, with the seed that every cell starts from."""
    unused = torch.Generator().manual_seed(rank).get_state()
    return torch.initial_seed() == rank and not torch.equal(torch.get_rng_state(), unused)


def about_wrappers(names: Sequence[str]) -> Iterator[str]:
    """A DDP wrapper ends with its process group."""
    for name in names:
        yield f"`{name}` came back without its DDP wrapper. Wrap it again in the next cell."


def about_drift(by_rank: Sequence[Mapping[str, str]]) -> Iterator[str]:
    """Rank 0's parameters stand for every rank's only if they are the same."""
    names, ranks = [], set()
    for name, digest in by_rank[0].items():
        if others := {rank for rank, theirs in enumerate(by_rank) if theirs.get(name, digest) != digest}:
            names.append(name)
            ranks |= others
    if names:
        which = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
        yield (
            f"the parameters of {name_ranks(sorted(ranks))} differ from rank 0's ({which}). "
            "Only rank 0's were kept. `--explain` looks for the cause."
        )


def about_broken_ties(kept: Mapping[str, Any], notebook: Mapping[str, Any]) -> Iterator[str]:
    """A model, its optimizer and its scheduler stay tied only if they come back together."""
    replaced = {part: name for name in kept for part in _parts(notebook.get(name))}
    strays = False
    for name, value in notebook.items():
        if name in kept or name.startswith("_"):  # IPython keeps old results under such names
            continue
        if shared := [replaced[part] for part in _parts(value) if part in replaced]:
            strays = True
            yield f"`{name}` is still tied to the old `{shared[0]}`, not to the kept one. Keep `{name}` too."
    # A kept value of another kind, such as a trainer, may be what holds the parameters.
    no_model = all(isinstance(value, Optimizer | LRScheduler | int | float) for value in kept.values())
    if no_model and not strays:
        for name in [name for name, value in kept.items() if isinstance(value, Optimizer)]:
            yield f"`{name}` came back with its own copy of the parameters. Keep their model too."


def about_random_numbers(kept: Mapping[str, Any], notebook: Mapping[str, Any], default: bool) -> list[str]:
    """A cell that carries on from an earlier one draws the same numbers again, unless it sets a seed."""
    optimizers = {name: value for name, value in kept.items() if isinstance(value, Optimizer)}
    carried_on = any(notebook.get(name) is earlier for name in optimizers for earlier in _kept_optimizers)
    _kept_optimizers.update(optimizers.values())
    if not (carried_on and default):
        return []
    return [
        "every cell starts from the same random numbers, so a shuffle or a dropout mask repeats. Keep an "
        "`epoch` too, and begin each epoch with torch.manual_seed(epoch * world_size + rank), "
        "and with sampler.set_epoch(epoch) if there is a DistributedSampler."
    ]


def _parameters(variable: str, value: Any) -> dict[str, Tensor]:
    if isinstance(value, nn.Module):
        return {f"{variable}.{name}": parameter for name, parameter in value.named_parameters()}
    if isinstance(value, Optimizer):
        held = [parameter for group in value.param_groups for parameter in group["params"]]
        return {f"parameter {index} of {variable}": parameter for index, parameter in enumerate(held)}
    if isinstance(value, nn.Parameter):
        return {variable: value}
    return {}


def _parts(value: Any) -> list[int]:
    """The identities of the objects through which this value can be tied to another."""
    if isinstance(value, LRScheduler):
        return [id(value.optimizer)]
    parameters = [id(parameter) for parameter in _parameters("", value).values()]
    return [id(value), *parameters] if isinstance(value, Optimizer) else parameters
