"""The report's charts, as SVG. No text of the user's is drawn here: the page sets it as HTML."""

import io
from collections.abc import Mapping, Sequence
from typing import cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("solid", "dashed", "dotted")
_MARKED_POINTS = 30
_HEATMAP_COLUMNS = 400

Curve = Sequence[Sequence[float]]
"""Each point is x, y, and the bottom and the top of the band around y."""


def style(run: int) -> tuple[str, str]:
    """The colour and the dashes of a run's lines, in words that CSS shares."""
    return _COLOURS[run % len(_COLOURS)], _DASHES[run // len(_COLOURS) % len(_DASHES)]


def curves(runs: Sequence[Curve], x_label: str, *, unit: str | None = None) -> str:
    """A line in its band, for each run that has points."""
    axes = _axes(x_label)
    for run, points in enumerate(runs):
        if points:
            colour, dashes = style(run)
            marker = "." if len(points) <= _MARKED_POINTS else None
            x, y, low, high = np.transpose(points)
            axes.plot(x, y, color=colour, linestyle=dashes, marker=marker)
            if (low != high).any():
                axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
    if unit is not None:
        axes.xaxis.set_major_locator(MaxNLocator(6))
        axes.xaxis.set_major_formatter(EngFormatter(unit))
    return _svg(axes)


def ranking(runs: Sequence[Sequence[float]]) -> str:
    """Each run's clients, from the lowest score to the highest."""
    points = [
        [(100 * (rank + 0.5) / len(scores), y, y, y) for rank, y in enumerate(sorted(scores))]
        for scores in runs
    ]
    return curves(points, "Percentile of clients")


def labels(counts: Mapping[int, Mapping[int, int]]) -> str:
    """The examples of each class that each client holds. Very many clients are thinned evenly."""
    clients = sorted(counts)[:: -(-len(counts) // _HEATMAP_COLUMNS)]
    classes = sorted({label for client in clients for label in counts[client]})
    grid = np.array([[counts[client].get(label, 0) for client in clients] for label in classes])
    axes = _axes("Client" if len(clients) == len(counts) else f"Client ({len(clients)} shown)")
    image = axes.imshow(grid, cmap="Blues", vmin=0, aspect="auto", interpolation="none")
    for axis, names in ((axes.xaxis, clients), (axes.yaxis, classes)):
        ticks = range(0, len(names), -(-len(names) // 10))
        axis.set_ticks(ticks, [str(names[tick]) for tick in ticks])
    axes.set_ylabel("Class")
    axes.grid(visible=False)
    axes.figure.colorbar(image, label="Examples", ticks=MaxNLocator(5, integer=True))
    return _svg(axes)


def _axes(x_label: str) -> Axes:
    axes = Figure(figsize=(5, 3.1), layout="constrained").add_subplot(xlabel=x_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.grid(color="#e6e6e6")
    axes.set_axisbelow(True)
    return axes


def _svg(axes: Axes) -> str:
    stream = io.StringIO()
    figure = cast(Figure, axes.figure)
    blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fedet"}):
        figure.savefig(stream, format="svg", metadata=blank)
    return stream.getvalue()[stream.getvalue().index("<svg") :]
