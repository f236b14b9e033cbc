"""The lessons' plots: ranks drifting apart, memory held by graphs, and loss curves."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradclinic.graph.nodes import saved_tensors, walk
from gradclinic.graph.picture import image_html

__all__ = ["drift", "losses", "memory", "saved_bytes"]

_WIDTH = 640  # pixels on the page
_LINES = [("#c2410c", "-", "o"), ("#0b5cad", "--", "s"), ("#15803d", ":", "^"), ("#7e22ce", "-.", "D")]
_LINES += [("#1f2328", "-", "x")]


@dataclass(frozen=True, repr=False)
class Plot:
    """A finished plot, which shows itself in a notebook."""

    png: bytes
    alt: str

    def __repr__(self) -> str:
        return self.alt

    def _repr_html_(self) -> str:
        return image_html(self.png, "png", self.alt).replace("<img ", f'<img width="{_WIDTH}" ', 1)


def drift(runs: Mapping[str, Sequence[Sequence[torch.Tensor]]]) -> Plot:
    """Plot the largest gap between ranks' copies of a weight. A run is each rank's weights at each step."""
    gaps = {}
    for label, ranks in _checked(runs).items():
        if len(ranks) < 2 or not all(isinstance(r, Sequence) and len(r) == len(ranks[0]) for r in ranks):
            raise ValueError(f"runs[{label!r}] needs, for two or more ranks, equally long lists of weights")
        steps = (torch.stack(weights).detach() for weights in zip(*ranks, strict=True))
        gaps[label] = [(weights.amax(0) - weights.amin(0)).max().item() for weights in steps]
    return _plot(gaps, "largest weight gap between ranks")


def memory(runs: Mapping[str, Sequence[int]]) -> Plot:
    """Plot the bytes that saved tensors hold at each step, as `saved_bytes` counts them."""
    peak = max(max(values) for values in _checked(runs).values())
    power = min(3, int(math.log(max(peak, 1), 1000)))
    scaled = {label: [value / 1000**power for value in values] for label, values in runs.items()}
    return _plot(scaled, f"saved tensors held ({('bytes', 'kB', 'MB', 'GB')[power]})")


def losses(runs: Mapping[str, Sequence[float]], ylabel: str = "loss") -> Plot:
    """Plot a loss curve for each run."""
    return _plot(runs, ylabel, from_zero=False)


def saved_bytes(tensor: torch.Tensor) -> int:
    """The memory that the live saved tensors of `tensor`'s graph keep, counting each storage once."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"saved_bytes needs a tensor, not {type(tensor).__name__}")
    saved = (each for node in walk([tensor.grad_fn]) for each in saved_tensors(node))
    return sum({each.storage: each.nbytes for each in saved if each.state == "live"}.values())


def _checked(runs: Any) -> Mapping[str, Any]:
    if not (isinstance(runs, Mapping) and 1 <= len(runs) <= len(_LINES)):
        raise ValueError(f"runs must be a dict from label to values, with 1 to {len(_LINES)} entries")
    for label, values in runs.items():
        if len(values) == 0:
            raise ValueError(f"runs[{label!r}] has no steps")
    return runs


def _plot(runs: Mapping[str, Any], ylabel: str, from_zero: bool = True) -> Plot:
    from matplotlib import style
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
    from PIL import Image

    curves = {str(k): [torch.as_tensor(v).item() for v in values] for k, values in _checked(runs).items()}
    # A Figure made without pyplot is not shown a second time at the end of the cell.
    with style.context(["default", {"text.parse_math": False, "font.size": 9}]):
        figure = Figure(figsize=(_WIDTH / 100, 3), layout="constrained")
        axes = figure.subplots()
        lines = []
        for index, (values, (colour, dashes, marker)) in enumerate(
            zip(curves.values(), _LINES, strict=False)
        ):
            # Staggered, hollow markers keep curves that coincide apart.
            every = max(1, len(values) // 8)
            marks: dict[str, Any] = {
                "marker": marker,
                "markevery": (index * every // len(curves), every),
                "fillstyle": "none",
            }
            lines += axes.plot(range(1, len(values) + 1), values, color=colour, linestyle=dashes, **marks)
        if from_zero:
            axes.update_datalim([(1, 0)])
        axes.set(xlabel="step", ylabel=ylabel)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e5e7eb")
        columns = len(curves) if sum(len(label) + 8 for label in curves) < 95 else 1
        figure.legend(lines, curves, loc="outside upper center", ncols=columns, frameon=False, handlelength=3)
        full, small = io.BytesIO(), io.BytesIO()
        figure.savefig(full, format="png", dpi=160)
    Image.open(full).convert("RGB").quantize(48, Image.Quantize.MAXCOVERAGE).save(small, "png", optimize=True)
    trends = "; ".join(f"{label} {_trend(values)}" for label, values in curves.items())
    return Plot(small.getvalue(), f"Line plot of {ylabel} by step: {trends}.")


def _trend(values: list[float]) -> str:
    """A curve in a word or two, coarse enough to be the same on another machine."""
    if not all(map(math.isfinite, values)):
        return "stops being finite"
    if not any(values):
        return "stays at zero"
    if abs(values[-1] - values[0]) <= 0.1 * abs(values[0]):
        return "ends about where it began"
    return "rises" if values[-1] > values[0] else "falls"
