"""Figures and a CSV table of the misclassified validation images."""

import io
import textwrap
from collections.abc import Sequence
from itertools import chain, compress
from pathlib import Path

import numpy as np
import torch
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from torch import Tensor

from pipeline.files import write_csv
from pipeline.training import tiles
from pipeline.visualization import style
from pipeline.visualization.capsules import draw_image_grid
from pipeline.visualization.samples import ModelSamples

MAX_CLASSES_WITH_COUNTS = 20  # larger confusion matrices have no numbers in their cells
MAX_CLASSES_WITH_NAMES = 100
MAX_MISTAKES = 10
LINE_HEIGHT_INCHES = 0.14


def count_label_outcomes(truth: Tensor, predicted: Tensor) -> dict[str, Tensor]:
    """Count each outcome per class, `[J]`, from the boolean `truth` and `predicted` `[N, J]`."""
    return {
        "true positives": (truth & predicted).sum(0),
        "false negatives": (truth & ~predicted).sum(0),
        "false positives": (predicted & ~truth).sum(0),
    }


def plot_confusion(samples: ModelSamples) -> Figure:
    """Plot the confusion matrix of `samples`.

    Multi-label data has no such matrix, so it gets a bar chart of each class's outcomes.
    """
    classes = samples.model.classes
    line_width = style.LABEL_WIDTH if len(classes) <= MAX_CLASSES_WITH_COUNTS else 80
    names = style.format_labels(classes, line_width)
    accuracy = samples.is_correct.float().mean()
    title = f"{accuracy:.2%} of {len(samples.truth):,} validation images are correct"
    rule = textwrap.fill(f"labels: {samples.model.decision_rule}", 50)
    row_inches = LINE_HEIGHT_INCHES * (max(name.count("\n") for name in names) + 1.4)
    plot_inches = min(max(row_inches * len(names), 3), 14)
    margin_inches = style.estimate_width_inches(names)
    font_size = 9 if len(names) <= 30 else 6
    if samples.model.labels_per_image != 1:
        figure = Figure((5 + margin_inches, plot_inches + 1), layout="constrained")
        _draw_outcome_bars(figure, samples, names, font_size, f"{title} in all labels\n{rule}")
    else:
        side_inches = plot_inches + margin_inches
        figure = Figure((side_inches + 1.6, side_inches + 0.8), layout="constrained")
        _draw_confusion_matrix(figure, samples, names, font_size, f"{title}\n{rule}")
    return figure


def _draw_outcome_bars(
    figure: Figure, samples: ModelSamples, names: Sequence[str], font_size: int, title: str
) -> None:
    axes = figure.subplots()
    outcomes = count_label_outcomes(samples.truth, samples.predicted)
    colors = style.PRIMARY_COLOR, style.SECONDARY_COLOR, style.MUTED_COLOR
    left = torch.zeros(len(names))
    for (outcome, counts), color in zip(outcomes.items(), colors, strict=True):
        axes.barh(range(len(names)), counts, left=left, color=color, label=outcome)
        left = left + counts
    axes.set_yticks(range(len(names)), names, fontsize=font_size)
    axes.set(title=title, xlabel="images", ylim=(len(names) - 0.5, -0.5))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)


def _draw_confusion_matrix(
    figure: Figure, samples: ModelSamples, names: Sequence[str], font_size: int, title: str
) -> None:
    counts = (samples.truth.T.float() @ samples.predicted.float()).long()
    fractions = counts / samples.truth.sum(0).clamp_min(1).unsqueeze(1)
    axes = figure.subplots()
    # The square-root scale keeps rare confusions visible beside a full diagonal.
    image = axes.imshow(fractions.numpy(), "Blues", norm=PowerNorm(0.5, 0, 1))
    figure.colorbar(image, label="fraction of the true class", shrink=0.7)
    axes.set(title=title, xlabel="predicted", ylabel="true")
    if len(names) <= MAX_CLASSES_WITH_NAMES:
        rotation = 0 if max(map(len, names)) <= 2 else 90
        axes.set_xticks(range(len(names)), names, fontsize=font_size, rotation=rotation)
        axes.set_yticks(range(len(names)), names, fontsize=font_size)
    if len(names) <= MAX_CLASSES_WITH_COUNTS:
        for row, column in np.argwhere(counts.numpy()):
            color = "white" if fractions[row, column] > 0.35 else style.TEXT_COLOR
            count = f"{counts[row, column]}"
            axes.text(column, row, count, ha="center", va="center", c=color, size=8)


def render_mistakes_csv(samples: ModelSamples) -> bytes:
    """Return all misclassified `samples` as CSV, worst first, with true and predicted scores."""
    rows: list[list[str | float]] = [
        ["path", "truth", "prediction", "truth score", "prediction score"]
    ]
    for index in samples.rank_mistakes():
        names, scores = [], []
        for class_mask in samples.truth[index], samples.predicted[index]:
            names.append(";".join(compress(samples.model.classes, class_mask)))
            scores.append(round(max(samples.lengths[index, class_mask].tolist(), default=0), 4))
        rows.append([samples.paths[index], *names, *scores])
    buffer = io.StringIO()
    write_csv(rows, buffer)
    return buffer.getvalue().encode(errors="backslashreplace")


def plot_worst_mistakes(samples: ModelSamples) -> Figure:
    """Plot a row for each of the worst `samples`: its input, and its predicted and true classes.

    If the model has a decoder, a reconstruction precedes each list of classes.
    """
    indices = samples.rank_mistakes()[:MAX_MISTAKES]
    if not len(indices):
        figure = Figure((5, 1))
        figure.suptitle(f"No mistakes on the {len(samples.truth):,} validation images")
        return figure
    names = style.format_labels(samples.model.classes)
    class_masks = {"predicted": samples.predicted, "true": samples.truth}
    captions = []  # for each row, the text of the predicted and of the true classes
    heights = []
    for index in indices:
        scores = samples.lengths[index]
        texts = [_format_classes(names, scores, masks[index]) for masks in class_masks.values()]
        captions.append(texts)
        line_count = max(text.count("\n") + 1 for text in texts)
        heights.append(max(0.9, LINE_HEIGHT_INCHES * (line_count + 1)))
    caption_width = 0.1 + style.estimate_width_inches(chain.from_iterable(captions))
    has_decoder = samples.model.net.decoder is not None
    if has_decoder:
        widths = [0.9, 0.9, caption_width, 0.9, caption_width]
        title = "The worst mistakes, with reconstructions of both labels"
    else:
        widths = [0.9, caption_width, caption_width]
        title = "The worst mistakes"

    margin_inches = 1.5 if samples.paths else 0.5
    figure = Figure((max(sum(widths), 4) + margin_inches, sum(heights) + 0.8), layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(
        len(indices), len(widths), squeeze=False, width_ratios=widths, height_ratios=heights
    )
    paths = [Path(samples.paths[index]) for index in indices if samples.paths]
    path_labels = iter(style.format_labels(["/".join(path.parts[-2:]) for path in paths]))
    for row, index, texts in zip(grid, indices, captions, strict=True):
        cells = iter(row)
        is_first_row = index == indices[0]
        draw_image_grid(
            next(cells), samples.load_images(index), title="input" if is_first_row else ""
        )
        if samples.paths:
            row[0].set_ylabel(next(path_labels), rotation=0, ha="right", va="center")
        for (heading, masks), text in zip(class_masks.items(), texts, strict=True):
            if has_decoder:
                objects = samples.reconstruct_images(index[None], masks)
                draw_image_grid(next(cells), tiles.colorize_objects(objects))
            axes = next(cells)
            axes.text(0, 0.5, text, va="center", size=8)
            axes.set_axis_off()
            axes.set_title(heading if is_first_row else "", loc="left")
    return figure


def _format_classes(names: Sequence[str], scores: Tensor, class_mask: Tensor) -> str:
    """Return a line with the name and score of each class in the boolean `class_mask` `[J]`."""
    lines = [f"{names[index]} ({scores[index]:.2f})" for index in class_mask.nonzero().flatten()]
    return "\n".join(lines) or "no class"
