"""Render the visualizations of a finished run or sweep, and log them as MLflow artifacts."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from pipeline.console import print_message, track_progress
from pipeline.environment import is_debug_enabled
from pipeline.evaluation.model_data import load_own_dataset
from pipeline.inference import model_loading
from pipeline.journal.records import Trial
from pipeline.journal.store import Journal
from pipeline.tracking import artifacts, lookup, pages, store
from pipeline.training import tiles
from pipeline.training.messages import Epoch
from pipeline.visualization import capsules, curves, mistakes, reconstructions, style
from pipeline.visualization.explorer import can_explore, render_explorer
from pipeline.visualization.report import render_report
from pipeline.visualization.samples import ModelSamples, collect_samples


def list_artifact_renderers(samples: ModelSamples) -> dict[str, Callable[[], bytes]]:
    """Map the path of each artifact that the model of `samples` supports to its renderer."""
    net, classes = samples.model.net, samples.model.classes
    first_indices = torch.arange(min(tiles.MAX_IMAGE_PAIRS, len(samples.truth)))
    plot_functions = {
        "confusion": mistakes.plot_confusion,
        "confusion-worst-mistakes": mistakes.plot_worst_mistakes,
        "roc": curves.plot_roc,
        "precision-recall": curves.plot_precision_recall,
        "reliability": curves.plot_reliability,
    }
    if net.decoder is not None:
        plot_functions["perturbation"] = capsules.plot_perturbations
    has_convolution = any(isinstance(layer, torch.nn.Conv2d) for layer in net.conv.modules())
    if net.capsule_layers and has_convolution and net.backbone is None:
        plot_functions["filters"] = capsules.plot_filters
    if capsules.trace_first_layer(samples, samples.load_images(first_indices[:1])) is not None:
        plot_functions["couplings"] = capsules.plot_couplings

    def render_class_names() -> bytes:
        return json.dumps(dict(enumerate(classes)), ensure_ascii=False).encode()

    def render_reconstructions() -> bytes:
        objects = samples.reconstruct_images(first_indices, samples.predicted)
        return tiles.render_reconstruction_pairs(samples.load_images(first_indices), objects)

    texts = [*classes, *samples.paths]
    renderers: dict[str, Callable[[], bytes]] = {
        f"pictures/{name}.png": partial(style.render_figure, partial(plot, samples), "png", texts)
        for name, plot in plot_functions.items()
    }
    renderers["pictures/classes.json"] = render_class_names
    if net.decoder is not None:
        renderers["pictures/reconstruction.png"] = render_reconstructions
    if samples.paths:
        renderers["mistakes.csv"] = partial(mistakes.render_mistakes_csv, samples)
    if can_explore(net):
        renderers["explorer.html"] = partial(render_explorer, samples)
    return renderers


def publish_visualizations(journal: Journal, best: tuple[Trial, Epoch] | None) -> None:
    """Log the report of a sweep's `journal`, and the visualizations of the `best` trial and epoch.

    An artifact that fails prints a warning and does not affect the others.
    """
    header = journal.header
    with _warn_on_error("the visualizations"):
        client = store.create_client()
        log_artifact = partial(artifacts.log_bytes, client)
        if header.kind == "sweep":
            with _warn_on_error("report.html"):
                log_artifact(header.run_id, "report.html", render_report(journal))
        if best is None or header.config.train.refit_epoch:  # a refit has no validation images
            return
        trial, epoch = best
        run_id = str(trial.sent.run_id)
        content = lookup.read_trial_checkpoint(journal, trial, epoch.number)
        model = model_loading.load_predictor(content, "The best trial's checkpoint")
        renderers = list_artifact_renderers(collect_samples(model, load_own_dataset(model)))
        progress = track_progress(renderers.items(), "Rendering the visualizations", len(renderers))
        for path, render_artifact in progress:
            with _warn_on_error(path):
                log_artifact(run_id, path, render_artifact())
        with _warn_on_error(pages.EPOCH_RECONSTRUCTIONS_PATH):
            if images := reconstructions.download_epoch_images(client, run_id, epoch.number):
                plot = partial(
                    reconstructions.plot_epoch_reconstructions,
                    images,
                    epoch.number,
                    model.image_shape,
                )
                log_artifact(
                    run_id, pages.EPOCH_RECONSTRUCTIONS_PATH, style.render_figure(plot, "png")
                )


@contextmanager
def _warn_on_error(artifact_name: str) -> Iterator[None]:
    """Turn an exception into a warning about `artifact_name`, unless CAPSNET_DEBUG=1."""
    try:
        yield
    except Exception as error:
        if is_debug_enabled():
            raise
        print_message(
            f"Could not make {artifact_name}; the model is not affected. {error!r}", "yellow"
        )
