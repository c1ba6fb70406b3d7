"""The slots of a network, and the description of a part that fills one. Imports no torch."""

import inspect
import json
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .validation import Rule


class Slot(NamedTuple):
    """A position in the network or in its training that one of several parts fills."""

    section: str  # the config section that holds the settings of the slot's parts
    key: str = ""  # the setting that selects a part
    default: str = "none"
    is_optional: bool = False  # filled only if an earlier part lists the slot in `uses`
    uses_all_parts: bool = False


# In order of selection: a part's `defaults` may select the parts of later slots.
SLOTS = {
    "dataset": Slot("data"),  # the caller of `PartSelection` selects it
    "kind": Slot("model", "model.kind", "capsnet"),
    "stem": Slot("model", "model.stem", "paper"),
    "primary": Slot("model", "model.primary", "capsules"),
    "layers": Slot("model", "model.layers", "dense"),
    "routing": Slot("model", "model.routing", "dynamic", is_optional=True),
    "decoder": Slot("model", "model.decoder", "dense"),
    "init": Slot("model", "model.init", "glorot"),
    "loss": Slot("loss", "loss.name", "margin"),
    "augmentation": Slot("data.augment", "data.augment.custom"),
    "metric": Slot("metric", uses_all_parts=True),
}


class Setting(NamedTuple):
    """The declaration of one setting."""

    annotation: Any
    default: Any


@dataclass(frozen=True)
class Part:
    """A named implementation of a slot, with its settings."""

    slot: str
    name: str
    # A function or a class. For a built-in part, "module:name" relative to this package.
    implementation: Callable[..., Any] | str
    settings: Mapping[str, Setting]
    defaults: Mapping[str, Any]  # for the settings of other parts, by dotted key
    uses: tuple[str, ...]  # the optional slots that this part needs
    rule: Rule | None  # a constraint on the mapping of all its settings

    @property
    def is_builtin(self) -> bool:
        return isinstance(self.implementation, str)

    @property
    def settings_by_key(self) -> dict[str, Setting]:
        section = SLOTS[self.slot].section
        return {f"{section}.{name}": setting for name, setting in self.settings.items()}

    def load_implementation(self) -> Callable[..., Any]:
        """Return the function or class. For a built-in part, this imports its module and torch."""
        if not isinstance(self.implementation, str):
            return self.implementation
        function: Callable[..., Any] = pkgutil.resolve_name(f"{__package__}.{self.implementation}")
        return function


Catalog = Mapping[tuple[str, str], Part]  # by slot and name


def read_settings(function: Callable[..., Any]) -> dict[str, Setting]:
    """Return the keyword-only parameters of a function or a class as settings.

    A parameter without an annotation takes the type of its default.

    Raises:
        TypeError: A parameter has no default, or one that JSON cannot store.
    """
    settings = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.kind is not parameter.KEYWORD_ONLY:
            continue
        try:
            json.dumps(parameter.default)
        except TypeError:
            raise TypeError(
                f"the setting {name} needs a default: a number, a string, a tuple or None"
            ) from None
        annotation = parameter.annotation
        if annotation is parameter.empty:
            annotation = Any if parameter.default is None else type(parameter.default)
        settings[name] = Setting(annotation, parameter.default)
    return settings
