"""Checks of a config against its dataset, which run before training starts."""

from typing import TYPE_CHECKING

import numpy as np

from pipeline.commands import pretrained
from pipeline.config.effects import is_pretrained
from pipeline.config.plugins import format_plugin_error, load_catalog
from pipeline.config.schema import Config, Train
from pipeline.config.validate import check_sweep_metric_name
from pipeline.data.dataset import Dataset
from pipeline.errors import InputError, format_suggestion

if TYPE_CHECKING:
    from capsnet.recording import RoutingRecorder
    from capsnet.sizes import NetworkSize

MAX_PARAMETERS = 500_000_000
# The weight, its gradient, Adam's two moments, and the copies of three of them in a checkpoint.
BYTES_PER_PARAMETER = 28


def check_sweep_metric(metric: str, dataset: Dataset) -> None:
    """Raise InputError if `metric` is undefined on the validation split of `dataset`."""
    if (
        metric == "val/auc"
        and np.count_nonzero(dataset.snapshot.count_images_per_class(dataset.val)) < 2
    ):
        raise InputError(
            "sweep.metric=val/auc needs two classes in the validation split, which has one. "
            "Increase data.validation, or choose another metric."
        )


def check_threshold_settings(train: Train, dataset: Dataset) -> None:
    """Raise InputError if `train.sensitivity` or `train.positive` cannot apply to `dataset`."""
    if not (train.sensitivity or train.positive):
        return
    classes = dataset.classes
    is_single_label = dataset.labels_per_image == 1
    if len(classes) != 2 or not is_single_label:
        key = "train.sensitivity" if train.sensitivity else "train.positive"
        actual = f"{len(classes)} classes" if is_single_label else "multi-label data"
        raise InputError(f"{key} is for two mutually exclusive classes, not for {actual}.")
    if train.positive and train.positive not in classes:
        suggestion = format_suggestion(train.positive, classes)
        raise InputError(f"train.positive cannot be {train.positive!r}. {suggestion}")
    if train.sensitivity and not dataset.snapshot.count_images_per_class(dataset.val).all():
        raise InputError(
            "train.sensitivity needs validation images of both classes. Increase data.validation."
        )


def measure_model(
    config: Config, dataset: Dataset, weights: pretrained.BackboneWeights
) -> "NetworkSize":
    """Return the size of the model that `config` builds for `dataset`.

    A backbone's architecture comes from `weights`, unless that is empty.

    Raises:
        InputError: The model cannot be built, has more than MAX_PARAMETERS parameters, or does
            not log `sweep.metric`.
    """
    from capsnet.backbones import BackboneError
    from capsnet.kernels.backends.selection import get_routing_backend
    from capsnet.sizes import measure_network, record_validation_pass

    try:
        get_routing_backend()
    except ValueError as error:
        raise InputError(f"{error}.") from None
    image_shape = dataset.image_shape
    class_count = len(dataset.classes)
    is_multilabel = dataset.labels_per_image != 1
    model_settings = dict(config.model)
    if weights and is_pretrained(config):
        backbone = weights[pretrained.get_weights_file_name(config, dataset)]
        model_settings["architecture"] = backbone["architecture"]
    try:
        size = measure_network(
            image_shape, class_count, several_labels=is_multilabel, **model_settings
        )
        if config.code:
            recorder = record_validation_pass(
                image_shape, class_count, several_labels=is_multilabel, **model_settings
            )
    except BackboneError as error:
        raise InputError(str(error)) from None
    except Exception as error:
        if config.code:
            raise InputError(
                f"The model failed:\n{format_plugin_error(error, config.code)}"
            ) from None
        raise InputError(f"{error}. Check data.image_size and the model.* settings.") from None
    if config.code:
        _check_routing_metric(config, recorder)
    if size.parameter_count > MAX_PARAMETERS:
        _, height, width = image_shape
        raise InputError(
            f"{height}×{width} images and {class_count} classes need {size.parameter_count:,} "
            f"parameters ({size.parameter_count * BYTES_PER_PARAMETER / 1e9:.0f} GB to train); the "
            f"limit is {MAX_PARAMETERS:,}. Lower data.image_size or model.primary_types, or "
            "set model.pool=20 and model.decoder=conv, which do not grow with the image."
        )
    return size


def _check_routing_metric(config: Config, recorder: "RoutingRecorder") -> None:
    """Raise InputError if `sweep.metric` is not logged, or is a loss that would be maximized."""
    metric = config.sweep.metric
    try:
        names = [*recorder.losses, *recorder.metrics]
        check_sweep_metric_name(metric, load_catalog(config.code), names)
    except InputError as error:
        routing = config.model.get("routing", "none")
        raise InputError(f"With model.routing={routing}, {error}") from None
    name = metric.removeprefix("val/")
    if name in recorder.losses and not name.endswith("loss"):
        raise InputError(
            f"sweep.metric={metric} would be maximized, but it is a loss. "
            f"Name it {name}_loss in votes.add_loss."
        )
