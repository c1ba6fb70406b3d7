"""Validate settings against their annotations, with pydantic. Imports no torch."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

from pydantic import ConfigDict, GetCoreSchemaHandler, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

VALUE_CONFIG = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
SECTION_CONFIG = VALUE_CONFIG | ConfigDict(frozen=True, extra="forbid")


class SettingError(ValueError):
    """A setting has an invalid value. `choices` lists the valid ones, where they are enumerable."""

    def __init__(
        self, message: str, key: str = "", value: Any = None, choices: Sequence[str] = ()
    ) -> None:
        super().__init__(message)
        self.key = key
        self.value = value
        self.choices = choices


@dataclass(frozen=True)
class Rule:
    """A constraint on a setting, as in `Annotated[int, Rule(lambda n: n % 2, "odd")]`.

    Args:
        predicate: Returns a true value if the setting's value is valid.
        description: Completes the error message "KEY must be ...".
    """

    predicate: Callable[[Any], Any]
    description: str

    def __get_pydantic_core_schema__(self, type_: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._check_value, handler(type_))

    def _check_value(self, value: Any) -> Any:
        if not self.predicate(value):
            raise PydanticCustomError("rule", "{expected}", {"expected": self.description})
        return value


@dataclass(frozen=True)
class Format:
    """Annotates a nested value, so that any error in it reads "KEY must be `description`"."""

    description: str

    def __get_pydantic_core_schema__(self, type_: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.custom_error_schema(
            handler(type_), "rule", custom_error_message=self.description
        )


Size = Annotated[int, Rule(lambda value: value >= 1, "at least 1")]
NonNegativeInt = Annotated[int, Rule(lambda value: value >= 0, "0 or more")]
Positive = Annotated[float, Rule(lambda value: value > 0, "a finite number above 0")]
NonNegative = Annotated[float, Rule(lambda value: value >= 0, "a finite number, 0 or more")]
Fraction = Annotated[float, Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")]


def validate_value(key: str, value: Any, annotation: Any) -> Any:
    """Return `value` converted to the type `annotation`, for example a list to a tuple.

    Raises:
        SettingError: `value` does not satisfy `annotation`. The message names `key`.
    """
    try:
        return _get_adapter(annotation).validate_python(value)
    except ValidationError as error:
        raise convert_error(error.errors()[0], key) from None


@cache
def _get_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=VALUE_CONFIG | ConfigDict(arbitrary_types_allowed=True))


def convert_error(details: Mapping[str, Any], key: str | None = None) -> SettingError:
    """Convert one item of `ValidationError.errors()`. `key` defaults to the item's location."""
    if key is None:
        # A location also holds indices and the names of union members, which are not keys.
        key = ".".join(name for name in details["loc"] if re.fullmatch(r"[a-z_][\w.]*", str(name)))
    value = details["input"]
    if details["type"] == "rule":
        return SettingError(f"{key} must be {details['msg']}, not {value}", key, value)
    if details["type"] == "value_error":
        return SettingError(f"{key}: {details['ctx']['error']}", key, value)
    if details["type"] == "literal_error":
        choices = re.split(", | or ", details["ctx"]["expected"].replace("'", ""))
        return create_choice_error(key, value, choices)
    if details["type"] == "missing":
        return SettingError(f"{key} cannot be {value!r}: it has too few items", key, value)
    reason = details["msg"].replace("Input should", "it should").replace("valid tuple", "list")
    return SettingError(f"{key} cannot be {value!r}: {reason}", key, value)


def create_choice_error(key: str, value: Any, choices: Sequence[str]) -> SettingError:
    """Return the error for a `value` of the setting `key` that is not among `choices`."""
    return SettingError(f"{key} must be {' or '.join(choices)}, not {value!r}", key, value, choices)
