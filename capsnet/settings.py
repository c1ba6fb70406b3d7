"""Select a part for each slot, and complete and validate their settings. Imports no torch."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from .parts import get_catalog
from .slots import SLOTS, Catalog, Part, Setting
from .validation import (
    NonNegative,
    NonNegativeInt,
    SettingError,
    create_choice_error,
    validate_value,
)

# The settings that belong to no single part.
COMMON_SETTINGS = {
    "model.center_crop": Setting(NonNegativeInt, 0),
    "model.pool": Setting(NonNegativeInt, 0),
    "loss.reconstruction_weight": Setting(NonNegative, 0.0005),
    "loss.reconstruction_values": Setting(NonNegativeInt, 0),
}


def get_declared_settings(catalog: Catalog) -> dict[str, Setting]:
    """Return, by dotted key, the settings of all parts in `catalog` and those that select them."""
    settings = {slot.key: Setting(str, slot.default) for slot in SLOTS.values() if slot.key}
    for part in catalog.values():
        settings = part.settings_by_key | settings
    return settings | COMMON_SETTINGS


class PartSelection:
    """The parts that `values` select, and the validated value of each of their settings.

    Args:
        values: Settings by dotted key, such as `model.stem`. The others take their defaults.
        catalog: The parts to select from. The default is every registered part.
        dataset: The part that supplies the data, unless a built-in source does.

    Attributes:
        parts: The selected parts, in the order of `SLOTS`.
        values: Every setting that affects the selected parts.
        inactive_values: The items of the argument `values` that affect no selected part.

    Raises:
        SettingError: A key is unknown, or a value is invalid.
    """

    def __init__(
        self, values: Mapping[str, Any], catalog: Catalog | None = None, dataset: Part | None = None
    ) -> None:
        self._catalog = catalog or get_catalog()
        declared_settings = get_declared_settings(self._catalog)
        if unknown_keys := values.keys() - declared_settings.keys():
            raise SettingError(f"no part has the setting {', '.join(sorted(unknown_keys))}")
        self.parts: list[Part] = [dataset] if dataset else []
        self.values: dict[str, Any] = {}
        requested = self._select_parts({**dataset.defaults, **values} if dataset else values)
        for settings in *(part.settings_by_key for part in self.parts), COMMON_SETTINGS:
            for key, setting in settings.items():
                # Where parts share a setting, the first part's default applies to all of them.
                value = requested.setdefault(key, setting.default)
                self.values[key] = validate_value(key, value, setting.annotation)
        for part in self.parts:
            if part.rule and not part.rule.predicate(settings := self.get_part_settings(part)):
                raise SettingError(
                    f"the {part.slot} {part.name} needs {part.rule.description}, not {settings}"
                )

        slot_names = {slot.key: name for name, slot in SLOTS.items()}
        self.inactive_values: dict[str, Any] = {}
        for key, value in values.items():
            if key in self.values:
                continue
            if key in slot_names:
                self.inactive_values[key] = self._find_part(slot_names[key], value).name
            else:
                annotation = declared_settings[key].annotation
                self.inactive_values[key] = validate_value(key, value, annotation)

    def _select_parts(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Fill `self.parts`, and return `values` with the `defaults` of those parts added."""
        requested = dict(values)
        for slot_name, slot in SLOTS.items():
            if slot.uses_all_parts:
                self.parts += (part for part in self._catalog.values() if part.slot == slot_name)
            elif slot.key and (
                not slot.is_optional or any(slot_name in part.uses for part in self.parts)
            ):
                selected_part = self._find_part(slot_name, requested.get(slot.key, slot.default))
                self.parts.append(selected_part)
                self.values[slot.key] = selected_part.name
                requested = {**selected_part.defaults, **requested}
        return requested

    def _find_part(self, slot_name: str, value: Any) -> Part:
        name = "none" if value in (None, False) else str(value)  # YAML's `null` and `off`
        if (slot_name, name) not in self._catalog:
            choices = sorted(part.name for part in self._catalog.values() if part.slot == slot_name)
            raise create_choice_error(SLOTS[slot_name].key, name, choices)
        return self._catalog[slot_name, name]

    def get_part_settings(self, part: Part) -> dict[str, Any]:
        """Return the keyword arguments for the implementation of `part`."""
        section = SLOTS[part.slot].section
        return {name: self.values[f"{section}.{name}"] for name in part.settings}

    def get_section(self, section: str) -> dict[str, Any]:
        """Return the values under `section`, such as "model", with that prefix removed."""
        prefix = f"{section}."
        return {
            key.removeprefix(prefix): value
            for key, value in self.values.items()
            if key.startswith(prefix)
        }

    def iter_bound_parts(self, slot_name: str) -> Iterator[tuple[str, "partial[Any]"]]:
        """Yield the name and the implementation, with its settings bound, of the slot's parts."""
        for part in self.parts:
            if part.slot == slot_name:
                yield part.name, partial(part.load_implementation(), **self.get_part_settings(part))

    def bind_part(self, slot_name: str) -> "partial[Any]":
        """Return the implementation that is selected for the slot, with its settings bound."""
        return next(self.iter_bound_parts(slot_name))[1]


def flatten_sections(**sections: Mapping[str, Any] | None) -> dict[str, Any]:
    """`flatten_sections(model={"stem": "deep"})` returns `{"model.stem": "deep"}`."""
    return {
        f"{section}.{name}": value
        for section, values in sections.items()
        for name, value in (values or {}).items()
    }
