"""Resolve the arguments that several commands share. Nothing here imports torch, Ray or MLflow."""

import re
from collections.abc import Sequence
from pathlib import Path

from pipeline.config.devices import resolve_device_name
from pipeline.config.load import parse_data_overrides
from pipeline.config.overrides import (
    Overrides,
    add_device_override,
    add_plugin_override,
    get_device_override,
)
from pipeline.config.plugins import read_plugins
from pipeline.config.schema import Data
from pipeline.errors import InputError

PluginPaths = Sequence[str | Path] | None

DEFAULT_RECIPE = "digits"
DEFAULT_SWEEP = "quickstart"
MODEL_NAME_PATTERN = re.compile(r"\w[\w .-]{0,199}(?<! )")


def get_config_source(source: str | Path | None, search: bool = False) -> str:
    """Return `source`, or else the default sweep if `search` is true, or the default recipe."""
    return str(source or (DEFAULT_SWEEP if search else DEFAULT_RECIPE))


def merge_overrides(overrides: Overrides, device: str | None, plugins: PluginPaths) -> Overrides:
    """Return `overrides`, plus `device` and `plugins` as settings if they are given."""
    return add_device_override(add_plugin_override(overrides, plugins or ()), device)


def prepare_inference(device: str | None, plugins: PluginPaths) -> str | None:
    """Load `plugins`, and return `device` or else CAPSNET_DEVICE, for running a trained model.

    Raises:
        InputError: The device name is invalid, or a plug-in cannot be loaded.
    """
    device = resolve_device_name(device)
    read_plugins(plugins or ())
    return device


def prepare_evaluation(
    overrides: Overrides, device: str | None, plugins: PluginPaths
) -> tuple[Data | None, str | None]:
    """Like `prepare_inference`, with `overrides` that may set `data.*` and `train.device`.

    Returns:
        The data settings, or None if `overrides` has none, and the device name.
    """
    device = prepare_inference(device or get_device_override(overrides), plugins)
    return parse_data_overrides(merge_overrides(overrides, None, plugins)), device


def check_model_name(name: str) -> None:
    """Raise InputError unless `name` is valid for a registered model."""
    if not MODEL_NAME_PATTERN.fullmatch(name):
        raise InputError(
            f"Invalid model name {name!r}. Use up to 200 letters, digits, spaces, '.', '_' and "
            "'-', starting with a letter, a digit or '_'."
        )
