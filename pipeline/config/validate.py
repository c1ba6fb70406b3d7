"""Validate settings, and report each invalid one as an InputError that names its key."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from capsnet.plugins import Plugin
from capsnet.settings import PartSelection, get_declared_settings
from capsnet.slots import SLOTS, Catalog, Part
from capsnet.validation import SettingError, convert_error, create_choice_error
from pipeline.config.keys import check_key, get_defaults, unflatten
from pipeline.config.plugins import BUILTIN_DATASETS, load_catalog
from pipeline.config.schema import FIXED_METRICS, LOSS_METRICS, Augment, Config, Origin
from pipeline.environment import strip_credentials
from pipeline.errors import InputError, format_suggestion


def validate_config(
    values: Mapping[str, Any],
    origins: Mapping[str, Origin] | None = None,
    plugins: Sequence[Plugin] = (),
) -> Config:
    """Return the Config for `values`, by dotted key, with declared defaults for the other keys.

    Args:
        values: The settings.
        origins: Who set each value that is not a default.
        plugins: The plug-ins whose parts `values` may select.

    Raises:
        InputError: A key is unknown, or a value is invalid.
    """
    catalog = load_catalog(plugins)
    defaults = get_defaults(catalog)
    for key, value in values.items():
        check_key(key, defaults)
        _check_not_boolean(key, value, defaults)
        _check_no_credentials(key, value)
    nested = unflatten({**values, **_validate_part_settings(values, catalog)})
    try:
        config = Config.model_validate(nested | {"origins": origins or {}, "code": plugins})
    except ValidationError as error:
        messages = dict.fromkeys(_format_error(convert_error(item)) for item in error.errors())
        raise InputError("\n".join(messages)) from None
    # A plug-in's routing may log any name, which `plan_checks` verifies by running the network.
    if not (plugins and config.sweep.metric.startswith("val/")):
        check_sweep_metric_name(config.sweep.metric, catalog)
    return config


def _validate_part_settings(values: Mapping[str, Any], catalog: Catalog) -> dict[str, Any]:
    """Return all settings of the selected parts, and those in `values` of other parts."""
    declared_settings = get_declared_settings(catalog)
    try:
        dataset = _find_dataset_part(values.get("data.name", BUILTIN_DATASETS[0]), catalog)
        part_values = {key: value for key, value in values.items() if key in declared_settings}
        selection = PartSelection(part_values, catalog, dataset)
    except SettingError as error:
        raise InputError(_format_error(error)) from None
    settings = selection.values | selection.inactive_values
    for key in dataset.settings_by_key if dataset else ():
        # Later commands run in other directories, and compare these values with stored JSON.
        if isinstance(settings[key], Path):
            settings[key] = settings[key].expanduser().resolve()
        settings[key] = to_jsonable_python(settings[key])
    if (backbone := settings.get("model.backbone")) and Path(backbone).expanduser().is_dir():
        settings["model.backbone"] = str(Path(backbone).expanduser().resolve())
    if "data.augment" in values:  # set as one value, which disables augmentation
        return {key: settings[key] for key in settings if not key.startswith("data.augment.")}
    return settings


def _find_dataset_part(name: Any, catalog: Catalog) -> Part | None:
    """Return the part that `name`, the value of `data.name`, selects; None if it is built in."""
    choices = [*BUILTIN_DATASETS, *(choice for slot, choice in catalog if slot == "dataset")]
    if name not in choices:
        raise create_choice_error("data.name", name, choices)
    return catalog.get(("dataset", name))


def _check_not_boolean(key: str, value: Any, defaults: Mapping[str, Any]) -> None:
    """Reject a boolean that pydantic would convert to 0 or 1. False unsets an optional setting."""
    if not isinstance(value, bool) or key not in defaults or key == "data.official_split":
        return
    if defaults[key] is None and value:
        raise InputError(f"{key} takes a value, not true.")
    expected = {int: "number", float: "number", list: "list", tuple: "list"}
    if type_name := expected.get(type(defaults[key])):
        raise InputError(f"{key} takes a {type_name}, not {str(value).lower()}.")


def _check_no_credentials(key: str, value: Any) -> None:
    if key == "tags":
        for tag_key, text in value.items():
            _check_no_credentials(f"tags.{tag_key}", text)
    if isinstance(value, str) and strip_credentials(value) != value:
        raise InputError(
            f"{key} contains credentials, which would be logged. Put them in the environment, "
            "as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for S3."
        )


def check_sweep_metric_name(
    metric: str, catalog: Catalog, routing_names: Sequence[str] = ()
) -> None:
    """Raise InputError unless `metric` is built in, a metric part, or among `routing_names`."""
    names = [*(name for slot, name in catalog if slot == "metric"), *routing_names]
    metrics = dict.fromkeys([*FIXED_METRICS, *LOSS_METRICS, *(f"val/{name}" for name in names)])
    if metric not in metrics:
        raise InputError(f"sweep.metric cannot be {metric!r}. {format_suggestion(metric, metrics)}")


def _format_error(error: SettingError) -> str:
    if error.key == "data.augment":
        keys = ", ".join(Augment.model_fields)
        return f"data.augment cannot be {error.value!r}. Set it to none, or set its keys: {keys}."
    if not error.choices:
        return f"{str(error).removesuffix('.')}."
    suggestion = format_suggestion(str(error.value), error.choices)
    message = f"{error.key} cannot be {error.value!r}. {suggestion}"
    if error.key == "data.name" or any(slot.key == error.key for slot in SLOTS.values()):
        message += " Your own needs plugins=[FILE]."
    return message
