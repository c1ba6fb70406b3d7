"""The entries of `model.conv_capsules`, each a list or a mapping. Imports no torch."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from .validation import SECTION_CONFIG, Format, NonNegativeInt, Size

LIST_FIELDS = "types", "dim", "kernel", "stride"

ConvCapsuleEntry = tuple[int, int, int, int] | Mapping[str, Any]


class ConvCapsuleSettings(BaseModel):
    """The settings of one convolutional capsule layer."""

    model_config = SECTION_CONFIG

    types: Size
    dim: Size
    kernel: Size = 3
    stride: Size = 1
    # `fields` lacks a kernel that is invalid.
    padding: NonNegativeInt = Field(default_factory=lambda fields: fields.get("kernel", 0) // 2)
    residual: bool = False

    @model_validator(mode="after")
    def _check_padding(self) -> Self:
        if self.padding >= self.kernel:  # a window would hold nothing but padding
            raise ValueError(f"padding ({self.padding}) must be less than kernel ({self.kernel})")
        return self


def parse_conv_capsule_entry(entry: ConvCapsuleEntry) -> ConvCapsuleSettings:
    """Return the settings of `entry`, with the defaults of those that it omits."""
    fields = entry if isinstance(entry, Mapping) else dict(zip(LIST_FIELDS, entry, strict=True))
    return ConvCapsuleSettings.model_validate(fields)


# Validation yields plain tuples and complete dicts, which JSON and checkpoints can store.
ConvCapsuleMapping = Annotated[
    dict[str, Any], AfterValidator(lambda entry: parse_conv_capsule_entry(entry).model_dump())
]
ConvCapsuleEntries = Annotated[
    tuple[tuple[Size, Size, Size, Size] | ConvCapsuleMapping, ...],
    Format(
        "a list of [types, dim, kernel, stride], each at least 1, as in [[16,8,3,2]], or of "
        "mappings with types, dim and optionally kernel, stride, padding (below kernel) and "
        "residual, as in [{types: 16, dim: 8, padding: 0}]"
    ),
]
