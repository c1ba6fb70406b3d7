"""`@part`, which registers a user's function or class as a part. Imports no torch."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .builtin_parts import BUILTIN_PARTS
from .slots import SLOTS, Catalog, Part, read_settings
from .validation import NonNegative as NonNegative
from .validation import Positive as Positive
from .validation import Rule as Rule
from .validation import Size as Size

Implementation = TypeVar("Implementation", bound=Callable[..., Any])

USER_PARTS: dict[tuple[str, str], Part] = {}


def part(
    slot: str,
    name: str,
    *,
    defaults: Mapping[str, Any] | None = None,
    uses: tuple[str, ...] = (),
    rule: Rule | None = None,
) -> Callable[[Implementation], Implementation]:
    """Return a decorator that registers a function or a class as a part.

    Its keyword-only parameters become its settings. A later definition replaces an earlier one
    with the same `slot` and `name`, including a built-in one: a plug-in's stored models must load
    after a release has added a part of that name. docs/plugins.md has each slot's signature.

    Args:
        slot: A key of `SLOTS`, such as "routing".
        name: The value that selects the part, as in `model.routing=NAME`.
        defaults: Defaults for other parts' settings, by dotted key, where this part is selected.
        uses: The optional slots that the part needs.
        rule: A constraint on the mapping of all the part's settings.

    Raises:
        ValueError: `slot` is unknown, or `name` is malformed or that of a built-in routing.
    """
    if slot not in SLOTS:
        raise ValueError(f"there is no slot {slot!r}; choose from {', '.join(SLOTS)}")
    if not name.replace("-", "_").isidentifier():
        raise ValueError(f"a part's name may contain letters, digits, '_' and '-', not {name!r}")
    if slot == "routing" and (slot, name) in BUILTIN_PARTS:  # it names a published method
        raise ValueError(f"there is a built-in {slot} named {name}; give yours another name")

    def register_part(implementation: Implementation) -> Implementation:
        settings = read_settings(implementation)
        USER_PARTS[slot, name] = Part(
            slot, name, implementation, settings, defaults or {}, uses, rule
        )
        return implementation

    return register_part


def get_catalog() -> Catalog:
    """Return the built-in parts and all that this process has registered."""
    return BUILTIN_PARTS | USER_PARTS
