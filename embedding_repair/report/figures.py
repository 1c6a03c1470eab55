"""The report's figures. None shows a text or a token, so they are safe to send to a tracker."""

from collections.abc import Mapping, Sequence
from io import BytesIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from embedding_repair.core.examples import Array
from embedding_repair.core.task.metric import Metric
from embedding_repair.steps import STATE_TITLES

BLUE, ORANGE, GREY = "#2563a8", "#d9682b", "#8a8f98"
MAX_ANNOTATED_CLASSES, MAX_LINEAR_RATIO = 15, 20


def render_png(figure: Figure) -> bytes:
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=150, metadata={"Software": None})
    return buffer.getvalue()


def _create_axes(width: float = 5.0, height: float = 3.0) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def plot_scores(rows: Mapping[str, tuple[float, float, float]], metric: Metric) -> Figure:
    """Each state's (score, low, high)."""
    figure, axes = _create_axes(5.6, 0.9 + 0.36 * len(rows))
    max_score = max(max(row) for row in rows.values()) or 1
    for index, (step, (score, low, high)) in enumerate(rows.items()):
        color = {"intact": GREY, "polish": ORANGE}.get(step, BLUE)
        axes.barh(index, score, 0.62, color=color)
        axes.plot([low, high], [index, index], color="black", linewidth=1.2)
        end = max(high, score), index
        axes.annotate(
            metric.format_score(score), end, (4, 0), textcoords="offset points", va="center"
        )
    axes.set_yticks(range(len(rows)), [STATE_TITLES[step] for step in rows])
    axes.set(xlabel=f"{metric.title}, with 95% interval", xlim=(0, 1.15 * max_score))
    if (
        max_score
        > MAX_LINEAR_RATIO * min(score for score, _, _ in rows.values())
        > MAX_LINEAR_RATIO
    ):
        axes.set(xlim=(1, max_score**1.2), xscale="log")
    axes.invert_yaxis()
    return figure


def plot_row_norms(intact: Array, damaged: Array, repaired: Array) -> Figure:
    figure, axes = _create_axes()
    # Exploded and non-finite rows gather in the last bin.
    top = 1.5 * float(intact.max(initial=1e-6))
    series = [(intact, "intact", GREY), (damaged, "broken", ORANGE), (repaired, "repaired", BLUE)]
    for norms, label, color in series:
        clipped = np.nan_to_num(norms, nan=top).clip(0, top)
        if len(norms):
            axes.hist(clipped, 60, range=(0, top), color=color, alpha=0.7, label=label, log=True)
    axes.set(xlabel="Row norm", ylabel="Rows")
    axes.legend(frameon=False)
    return figure


def plot_broken_fractions(fractions: Sequence[float]) -> Figure:
    figure, axes = _create_axes()
    axes.hist(100 * np.array(fractions), 20, range=(0, 100), color=ORANGE, rwidth=0.9)
    axes.set(xlabel="Broken tokens in a text (%)", ylabel="Texts")
    return figure


def plot_confusion_matrix(counts: Array, classes: Sequence[str], step: str) -> Figure:
    side = min(3.0 + 0.25 * len(classes), 9)
    figure, axes = _create_axes(side + 0.4, side)
    fractions = counts / counts.sum(1, keepdims=True).clip(1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    if len(classes) <= MAX_ANNOTATED_CLASSES:
        for (row, column), count in np.ndenumerate(counts):
            color = "white" if fractions[row, column] > 0.55 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=color)
        names = [name[:20] for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=30, ha="right", parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlabel="Predicted", ylabel="True", title=STATE_TITLES[step])
    return figure


def plot_losses(losses: Sequence[float], step: str) -> Figure:
    figure, axes = _create_axes(4.0, 2.6)
    window = max(len(losses) // 12, 1)
    smooth = np.convolve(losses, np.ones(window) / window, "valid")
    axes.plot(losses, color=GREY, alpha=0.4, linewidth=0.8)
    axes.plot(np.arange(len(smooth)) + (window - 1) / 2, smooth, color=BLUE)
    axes.set(xlabel="Step", ylabel="Loss per text", title=step)
    return figure
