import io
import math

import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from gradclinic.course import plots


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each figure that is saved."""
    axes, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda self, *a, **k: (axes.extend(self.axes), save(self, *a, **k))
    )
    return axes


def curves(axes):
    return [list(line.get_ydata()) for line in axes.lines]


def test_drift_is_the_largest_gap_between_any_two_ranks(drawn):
    steps = [torch.zeros(2), torch.zeros(2)]
    apart = [steps, [torch.zeros(2), torch.tensor([1.0, 0])], [torch.zeros(2), torch.tensor([-2.0, 1])]]
    plot = plots.drift({"wrong": apart, "right": [steps, steps]})
    assert curves(drawn[0]) == [[0, 3], [0, 0]]
    assert repr(plot).endswith("wrong rises; right stays at zero.")


def test_memory_is_scaled_to_its_unit(drawn):
    plots.memory({"kept": [1_000_000, 3_000_000], "freed": [0, 0]})
    assert curves(drawn[0]) == [[1, 3], [0, 0]] and drawn[0].get_ylabel().endswith("(MB)")


def test_saved_bytes_counts_each_storage_once_and_nothing_that_is_freed():
    w = torch.ones(100, requires_grad=True)
    h = w.exp()
    loss = (h * h).sum() + h[:10].sin().sum()
    assert plots.saved_bytes(loss) == 400
    loss.backward()
    assert plots.saved_bytes(loss) == plots.saved_bytes(w) == 0


def test_lines_differ_by_dashes_and_markers_too(drawn):
    plots.losses({str(n): [n, 1] for n in range(4)}, ylabel="error")
    assert len({line.get_linestyle() for line in drawn[0].lines}) == 4
    assert len({line.get_marker() for line in drawn[0].lines}) == 4
    assert drawn[0].get_ylabel() == "error"


def test_a_plot_is_a_small_png_with_alt_text_and_labels_stay_text(drawn):
    falling = [torch.tensor(1 / n, requires_grad=True) for n in range(1, 200)]
    plot = plots.losses({"_a $\\oops$ <b>": falling, "b": [1, math.nan]})
    assert Image.open(io.BytesIO(plot.png)).format == "PNG" and len(plot.png) < 20_000
    assert "&lt;b&gt; falls; b stops being finite." in plot._repr_html_()
    assert drawn[0].figure.legends[0].texts[0].get_text() == "_a $\\oops$ <b>"


def test_bad_runs_are_named():
    with pytest.raises(ValueError, match="dict from label"):
        plots.losses([1, 2])
    with pytest.raises(ValueError, match=r"runs\['a'\] has no steps"):
        plots.memory({"a": []})
    for ranks in ([[torch.ones(1)]], [None, None], [[torch.ones(1)], []]):
        with pytest.raises(ValueError, match="two or more ranks"):
            plots.drift({"a": ranks})
