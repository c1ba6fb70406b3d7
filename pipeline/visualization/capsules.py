"""Figures of a model's capsules, first-layer filters and coupling coefficients.

Shapes: N images, T routing iterations, I input capsules, J output capsules.
"""

import math

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from torch import Tensor

from capsnet.couplings import LayerTrace
from pipeline.training import tiles
from pipeline.visualization import style
from pipeline.visualization.samples import ModelSamples

# As in figure 4 of Sabour et al. (2017).
MAX_OFFSET = 0.25
MAX_OFFSET_COUNT = 11

MAX_DIMENSIONS = 32
MAX_FILTERS = 64
MAX_CLASSES = 10
MAX_COUPLING_COLUMNS = 5
MAP_ASPECT_RANGE = (1 / 3, 3)  # height / width; a more oblong coupling map is stretched


def draw_image_grid(
    axes: Axes, images: Tensor, column_count: int = 1, title: str = ""
) -> np.ndarray:
    """Draw `images` `[N, C, H, W]` on `axes`, and return the grid as uint8 `[height, width, 3]`."""
    pixels = tiles.make_image_grid(images, column_count)
    axes.imshow(pixels)
    axes.set(title=title, xticks=[], yticks=[], frame_on=False)
    return pixels


@torch.no_grad()
def plot_perturbations(samples: ModelSamples) -> Figure:
    """Plot reconstructions of two `samples`, with one class capsule dimension perturbed per row."""
    indices = samples.select_examples(MAX_CLASSES)
    indices = indices[[len(indices) // 3, len(indices) * 2 // 3]].unique()
    capsule_dim = samples.capsules.shape[2]
    dimension_count = min(capsule_dim, MAX_DIMENSIONS)
    height, width = samples.model.image_shape[1:]
    # A cell's area is constant, within bounds on its height. Wide cells leave fewer offsets.
    max_grid_inches = style.MAX_FIGURE_INCHES - 0.7
    cell_height = min(max(0.32 * math.sqrt(height / width), 0.25), 0.7)
    cell_width = min(cell_height * width / height, max_grid_inches / 3)
    offset_count = min(MAX_OFFSET_COUNT, (round(max_grid_inches / cell_width) - 1) // 2 * 2 + 1)
    offsets = torch.linspace(-MAX_OFFSET, MAX_OFFSET, offset_count)
    unit_vectors = torch.eye(capsule_dim)[:dimension_count, None]
    perturbations = (unit_vectors * offsets[:, None]).flatten(0, 1)
    class_names = style.format_labels(samples.model.classes)

    panel_width = 0.7 + min(max(offset_count * cell_width, 2), max_grid_inches)
    panel_height = 0.9 + dimension_count * cell_height
    column_count = len(indices) if 2 * panel_width <= style.MAX_FIGURE_INCHES else 1
    row_count = len(indices) // column_count
    figure = Figure((column_count * panel_width, row_count * panel_height), layout="constrained")
    figure.suptitle("Reconstructions with one class capsule dimension perturbed")
    panels = figure.subplots(row_count, column_count, squeeze=False).flat
    for axes, index in zip(panels, indices, strict=True):
        label = (samples.lengths[index] + samples.truth[index]).argmax()  # the best true class
        perturbed = samples.capsules[index] + perturbations.unsqueeze(1)
        decoded = samples.model.net.reconstruct(perturbed, label.expand(len(perturbed)))
        pixels = draw_image_grid(axes, decoded, offset_count, f"Class {class_names[label]}")
        column_centers = _compute_cell_centers(offset_count, pixels.shape[1])
        row_centers = _compute_cell_centers(dimension_count, pixels.shape[0])
        offset_labels = f"−{MAX_OFFSET}", "0", f"+{MAX_OFFSET}"
        axes.set_xticks(column_centers[:: offset_count // 2], offset_labels)
        axes.set_yticks(row_centers, map(str, range(dimension_count)))
        axes.set(xlabel="offset added to the dimension", ylabel="dimension")
        axes.tick_params(length=0)
    return figure


@torch.no_grad()
def plot_filters(samples: ModelSamples) -> Figure:
    """Plot the first convolution's most active filters, their maps, and the primary capsules."""
    net = samples.model.net
    image = samples.load_images(samples.select_examples(1))
    convolution = next(layer for layer in net.modules() if isinstance(layer, torch.nn.Conv2d))
    inputs: list[Tensor] = []  # the stem may crop or normalize the image first
    with convolution.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments)):
        primary_lengths = net.compute_primary_capsules(image).scores[0]
    feature_maps = convolution(inputs[0]).relu()[0]
    filter_indices = feature_maps.flatten(1).mean(1).argsort(descending=True)[:MAX_FILTERS]
    weights = convolution.weight[filter_indices]
    feature_maps = feature_maps[filter_indices].unsqueeze(1)
    lengths = primary_lengths.unflatten(0, (*(net.grid or (1, 1)), -1)).permute(2, 0, 1)

    figure = Figure((style.MAX_FIGURE_INCHES, 7.5), layout="constrained")
    figure.suptitle("From pixels to primary capsules")
    axes = figure.subplots(2, 2).flatten()
    column_count = math.ceil(math.sqrt(len(filter_indices)))
    draw_image_grid(axes[0], image, title="Input")
    title = f"The {len(filter_indices)} most active of {len(convolution.weight)} filters"
    draw_image_grid(axes[1], 0.5 + _normalize_peak(weights) / 2, column_count, title)
    draw_image_grid(axes[2], _normalize_peak(feature_maps), column_count, "Their feature maps")

    color_scale = ScalarMappable(Normalize(lengths.min().item(), lengths.max().item()), "viridis")
    colors = torch.tensor(color_scale.to_rgba(lengths.flatten().numpy())[:, :3])
    length_maps = colors.view(*lengths.shape, 3).movedim(3, 1)
    column_count = math.ceil(math.sqrt(len(length_maps)))
    draw_image_grid(axes[3], length_maps, column_count, "Primary capsules by type")
    figure.colorbar(color_scale, ax=axes[3], label="length", shrink=0.8)
    return figure


@torch.no_grad()
def trace_first_layer(samples: ModelSamples, image: Tensor) -> LayerTrace | None:
    """Trace the first capsule layer on `image` `[1, C, H, W]`.

    Returns None unless it has couplings, and its inputs have a grid or are the primary capsules.
    """
    net = samples.model.net
    trace = net.trace_routing(image)
    if trace is None or len(trace.inputs.pose) != 1:  # the batch axis may hold several windows
        return None
    if trace.inputs.grid:
        return trace
    if not trace.inputs.pose.equal(net.compute_primary_capsules(image).pose):
        return None
    return trace._replace(inputs=trace.inputs._replace(grid=net.grid or (1, 1)))


@torch.no_grad()
def compute_coupling_maps(samples: ModelSamples, indices: Tensor) -> Tensor:
    """Compute the fraction of each grid position's output that is routed to each capsule.

    The capsules at a position are weighted by their length, because a short one has small votes.

    Args:
        samples: The samples of a model for which `trace_first_layer` returns a trace.
        indices: `[N]`, indices into `samples`.

    Returns:
        `[N, T, J, grid rows, grid columns]`.
    """
    maps = []
    for image in samples.load_images(indices).split(1):
        trace = trace_first_layer(samples, image)
        assert trace is not None and trace.inputs.grid is not None
        shape = *trace.inputs.grid, -1
        weights = (trace.inputs.scores[0] + 1e-12).unflatten(0, shape)
        weighted = trace.couplings[:, 0].unflatten(2, shape) * weights
        maps.append(weighted.sum(-1) / weights.sum(-1))
    return torch.stack(maps)


def select_top_outputs(maps: Tensor) -> Tensor:
    """Return the sorted indices of the MAX_CLASSES outputs with the largest final coupling.

    `maps` are the coupling maps of one image, `[T, J, grid rows, grid columns]`.
    """
    return maps[-1].mean((1, 2)).argsort(descending=True)[:MAX_CLASSES].sort().values


def plot_couplings(samples: ModelSamples) -> Figure:
    """Plot the coupling maps of one of `samples`, with a row for each routing iteration."""
    indices = samples.select_examples(1)
    maps = compute_coupling_maps(samples, indices)[0]
    iteration_count, output_count = maps.shape[:2]
    output_indices = select_top_outputs(maps).tolist()
    block_count = math.ceil(len(output_indices) / MAX_COUPLING_COLUMNS)
    column_count = math.ceil(len(output_indices) / block_count)
    row_count = block_count * iteration_count
    trace = trace_first_layer(samples, samples.load_images(indices))
    assert trace is not None
    has_hidden_layers = not trace.outputs_classes
    if has_hidden_layers:
        names = [f"hidden {index}" for index in range(output_count)]
    else:
        names = style.format_labels(samples.model.classes, 13)
    uniform = maps[0].mean().item()  # less than 1 / J with leaky routing
    max_deviation = max((maps - uniform).abs().max().item(), uniform / 100)
    low, high = uniform - max_deviation, uniform + max_deviation

    size = (3 + 1.05 * column_count, 0.5 + 0.6 * block_count + 1.05 * row_count)
    figure = Figure(size, layout="constrained")
    figure.suptitle("Coupling coefficients by image position")
    width_ratios = [1.5] + [1] * column_count
    grid = figure.add_gridspec(row_count, column_count + 1, width_ratios=width_ratios)
    draw_image_grid(figure.add_subplot(grid[:, 0]), samples.load_images(indices), title="Input")
    panels = []
    aspect = np.clip(maps.shape[2] / maps.shape[3], *MAP_ASPECT_RANGE)
    for iteration in range(iteration_count):
        for position, output_index in enumerate(output_indices):
            block, column = divmod(position, column_count)
            row = block * iteration_count + iteration
            axes = figure.add_subplot(
                grid[row, column + 1], xticks=[], yticks=[], box_aspect=aspect
            )
            image = axes.imshow(
                maps[iteration, output_index].numpy(), "RdBu_r", vmin=low, vmax=high, aspect="auto"
            )
            axes.spines[:].set_visible(True)
            if iteration == 0:
                is_true_class = not has_hidden_layers and samples.truth[indices[0], output_index]
                weight = "bold" if is_true_class else "normal"
                axes.set_title(names[output_index], weight=weight, fontsize=8)
            if column == 0:
                axes.set_ylabel(f"iteration {iteration + 1}")
            panels.append(axes)
    label = f"coupling (uniform: {uniform:.2g})"
    colorbar = figure.colorbar(image, ax=panels, label=label, shrink=0.9)
    colorbar.ax.set_ylim(bottom=max(0, low))
    return figure


def _compute_cell_centers(cell_count: int, extent: int) -> np.ndarray:
    return (np.arange(cell_count) + 0.5) * extent / cell_count


def _normalize_peak(images: Tensor) -> Tensor:
    """Scale each of `images` `[N, C, H, W]` to a maximum absolute value of 1."""
    return images / images.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-12)
