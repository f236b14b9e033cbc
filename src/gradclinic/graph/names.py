"""Turn what the user passes to `draw` into named tensors, and say why a tensor has no graph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Module:
    """A module by name and class, so that a picture need not keep the module itself."""

    name: str
    kind: str


@dataclass(frozen=True)
class Named:
    """A tensor, its name, and the modules that hold it, outermost first."""

    name: str
    tensor: torch.Tensor
    modules: tuple[Module, ...] = ()


def name_outputs(output: Any, name: str = "") -> Iterator[Named]:
    """The tensors in nested tuples, lists, dicts and dataclasses. Anything else in them is passed over."""
    if isinstance(output, torch.Tensor):
        yield Named(name or "output", output)
    elif isinstance(output, Mapping):
        for key, value in output.items():
            yield from name_outputs(value, _join(name, str(key)))
    elif is_dataclass(output):
        yield from name_outputs({field.name: getattr(output, field.name) for field in fields(output)}, name)
    elif isinstance(output, tuple | list):
        for index, value in enumerate(output):
            yield from name_outputs(value, f"{name or 'output'}[{index}]")


def name_model(model: Any, name: str = "", outer: tuple[Module, ...] = ()) -> Iterator[Named]:
    """The parameters and buffers of a module, or of a dict of modules and tensors."""
    if isinstance(model, torch.Tensor) and name:
        yield Named(name, model, outer)
    elif isinstance(model, Mapping):
        for key, value in model.items():
            yield from name_model(value, _join(name, str(key)), outer)
    elif isinstance(model, nn.Module):
        # Containers have no forward, so nothing in a graph belongs to them.
        if not isinstance(model, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict):
            outer = (*outer, Module(name, type(model).__name__))
        own = [*model.named_parameters(recurse=False), *model.named_buffers(recurse=False)]
        yield from name_model(dict([*own, *model.named_children()]), name, outer)
    elif model is not None:
        what = f"model[{name!r}]" if name else "model"
        raise TypeError(
            f"{what} is a {type(model).__name__}; pass a module, or a dict of modules and tensors"
        )


def why_no_graph(tensor: torch.Tensor, known: list[Named]) -> str:
    """The likeliest reason that `tensor` has no grad_fn."""
    parameters = [named.tensor for named in known if isinstance(named.tensor, nn.Parameter)]
    if tensor.is_inference():
        return "it was made under torch.inference_mode()"
    if tensor.requires_grad:
        return "it is a leaf, where a graph begins. Draw something computed from it"
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return (
            f"its dtype is {tensor.dtype}, which cannot carry a gradient (argmax and comparisons give such)"
        )
    if not torch.is_grad_enabled():
        return "gradients are switched off here, by torch.no_grad() or set_grad_enabled(False)"
    if parameters and not any(parameter.requires_grad for parameter in parameters):
        return "every parameter of the model is frozen (requires_grad=False)"
    return "it was detached, made under torch.no_grad(), or computed only from tensors without requires_grad"


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
