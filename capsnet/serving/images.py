"""Decodes and preprocesses image files. Training and serving share this code.

`values` are [H, W, C] in the file's dtype, and `pixels` are uint8 [C, H, W] in the network's size.
"""

import io
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

from .dicom import SLICES_HINT, DicomImage, decode_dicom, is_dicom

PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
LOSSY_FORMATS = ("JPEG", "MPO", "GIF", "WEBP", "AVIF", "JPEG2000")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2  # TIFF photometric interpretations
DRAFT_MARGIN = 4  # a JPEG is decoded at a reduced scale, down to this multiple of the target size
FULL_RANGES = {"8-bit": (0, 255), "integer": (0, 65535), "float": (0, 1)}


@dataclass(frozen=True)
class Preprocessing:
    """The preprocessing that training chose. Checkpoints store these fields by name."""

    shape: tuple[int, int, int]  # channels, height, width
    # The values that map to black and white, for each value kind in the training data.
    ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    all_bands: bool = False  # read what Pillow would drop: 16-bit color, and extra TIFF bands
    extra_band: str | None = "alpha"  # a band marked as alpha is "alpha" or "data"; None raises
    resize: str = "stretch"  # or "pad" or "crop", which preserve the aspect ratio
    # Apply a TIFF's pages, orientation and polarity at every bit depth. Models of release 0.5.0
    # and earlier were trained without these tags, and must get the same inputs.
    tiff_tags: bool = False
    window: Sequence[float] | None = None  # center and width, for grayscale DICOM files
    file_window: bool = True  # without `window`, apply each DICOM file's own
    has_dicom: bool = False  # the training data has DICOM files, so serving requires pydicom


class ImageError(ValueError):
    """An image cannot be decoded or preprocessed."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name = name
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.name} {self.cause}"


class DecodedImage(NamedTuple):
    """An image before scaling and resizing."""

    values: np.ndarray  # [H, W, C], upright and opaque, in the file's dtype
    size: tuple[int, int]  # height and width in the file
    lossy: bool = False
    needs_all_bands: bool = False
    dicom: DicomImage | None = None


def decode_to_pixels(content: bytes, preprocessing: Preprocessing, name: object) -> np.ndarray:
    """Return the file `content` as uint8 [C, H, W]. Raise an ImageError for `name` on failure."""
    with wrap_image_errors(name):
        decoded = decode_image_values(content, preprocessing, max(preprocessing.shape[1:]))
        return to_pixels(decoded.values, preprocessing)


@contextmanager
def wrap_image_errors(name: object) -> Iterator[None]:
    """Convert any exception in the block to an ImageError for the image `name`."""
    try:
        yield
    except Image.UnidentifiedImageError:
        raise ImageError(str(name), "is not an image in a known format.") from None
    except Exception as error:  # each decoder raises different exception types
        raise ImageError(str(name), f"cannot be read as an image: {error}") from None


def decode_image_values(
    content: bytes, preprocessing: Preprocessing, target_side: int
) -> DecodedImage:
    """Decode the file `content`. `target_side` is the size that it will be downscaled to."""
    if is_dicom(content):  # first, since a DICOM preamble may be a TIFF header
        dicom = decode_dicom(content, preprocessing.window, preprocessing.file_window)
        return DecodedImage(dicom.values, dicom.values.shape[:2], dicom.is_lossy, dicom=dicom)
    if _is_nifti(content):
        raise ValueError(f"it is a NIfTI volume. {SLICES_HINT}")
    if preprocessing.all_bands:
        values = _read_all_bands(content, preprocessing)
        if values is not None:
            return DecodedImage(values, values.shape[:2], needs_all_bands=True)
    with Image.open(io.BytesIO(content), formats=PILLOW_FORMATS) as image:
        lossy = image.format in LOSSY_FORMATS or "jpeg" in str(image.info.get("compression"))
        long_side, short_side = max(image.size), min(image.size)
        image.draft(None, (target_side * DRAFT_MARGIN,) * 2)
        values = np.atleast_3d(_to_opaque_array(image))
        # Read after the pixels, since loading a TIFF applies this tag and removes it.
        tags = image.getexif()
        values = _apply_orientation(values, tags.get(ExifTags.Base.Orientation))
        if preprocessing.tiff_tags and image.format == "TIFF":
            is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO
            if is_inverted and image.mode[0] in "IF":  # Pillow inverts only 8 bits or fewer
                values = _invert_values(values)
            _check_single_page(image)
        is_portrait = values.shape[0] > values.shape[1]
        size = (long_side, short_side) if is_portrait else (short_side, long_side)
        return DecodedImage(values, size, lossy)


def _is_nifti(content: bytes) -> bool:
    if content.startswith(b"\x1f\x8b"):  # gzip
        content = zlib.decompressobj(wbits=31).decompress(content, 348)
    return content[344:348] == b"n+1\0" or content[4:8] == b"n+2\0"


def _apply_orientation(values: np.ndarray, orientation: object) -> np.ndarray:
    """Turn [H, W, C] upright. `ImageOps.exif_transpose` would fail on any mistyped EXIF tag."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    return values[:, ::-1] if orientation in (2, 3, 6, 7) else values


def _invert_values(values: np.ndarray) -> np.ndarray:
    return 1 - values if values.dtype.kind == "f" else ~values


def _check_single_page(image: Image.Image) -> None:
    """Raise ValueError for several full-size pages. Smaller pages are previews, and ignored."""
    sizes = [page.size for page in ImageSequence.Iterator(image)]
    page_count = sizes.count(sizes[0])
    if page_count > 1:
        raise ValueError(f"it has {page_count} pages, where one is needed")


def _to_opaque_array(image: Image.Image) -> np.ndarray:
    """Return grayscale or RGB values, with transparency composited onto white."""
    if image.mode[0] not in "IF":
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        if image.mode not in ("L", "RGB"):
            image = image.convert("RGB")
    return np.asarray(image)


def _read_all_bands(content: bytes, preprocessing: Preprocessing) -> np.ndarray | None:
    """Return [H, W, C], or None if Pillow can read all the data in the file."""
    if content[1:4] == b"PNG" and content[24] == 16 and content[25]:  # bit depth and color type
        from imagecodecs import png_decode

        return remove_alpha_band(png_decode(content), "alpha")
    if not content.startswith(TIFF_SIGNATURES):
        return None
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        page = tiff.pages.first
        has_axis_metadata = tiff.is_shaped or tiff.is_imagej or tiff.is_ome
        source = tiff.series[0] if has_axis_metadata or preprocessing.tiff_tags else page
        is_inverted = preprocessing.tiff_tags and page.photometric == WHITE_IS_ZERO
        is_pillow_readable = len(source.shape) == 2 and page.bitspersample < 64
        is_rgb8 = page.bitspersample == 8 and page.photometric == RGB
        is_pillow_readable |= source.shape[2:] == (3,) and is_rgb8
        is_pillow_readable &= not (is_inverted and page.bitspersample > 8)
        if is_pillow_readable or not (is_inverted or page.photometric in (BLACK_IS_ZERO, RGB)):
            return None
        if source.size > 4 * (Image.MAX_IMAGE_PIXELS or source.size):
            raise ValueError(
                f"its {source.size:,} values exceed the limit of 4 × PIL.Image.MAX_IMAGE_PIXELS"
            )
        values = np.atleast_3d(source.asarray().squeeze())
        if values.ndim > 3:
            raise ValueError(f"it is a stack of shape {values.shape}, not one image. {SLICES_HINT}")
        pages_are_bands = not has_axis_metadata and source.shape != page.shape
        values = np.moveaxis(values, 0 if pages_are_bands else infer_band_axis(values.shape), 2)
        if is_inverted:
            values = _invert_values(values)
        if preprocessing.tiff_tags:
            values = _apply_orientation(values, page.tags.valueof("Orientation"))
        has_alpha = any(page.extrasamples[-1:])
        return remove_alpha_band(values, preprocessing.extra_band) if has_alpha else values


def infer_band_axis(shape: Sequence[int]) -> int:
    """Return 0 if an image of `shape` has its bands first, or 2 if it has them last."""
    first, middle, last = shape
    if last in (1, 3, 4) or first in (1, 3, 4):
        return 2 if last in (1, 3, 4) else 0
    if middle in (first, last):  # the two sides of a square
        return 2 if middle == first else 0
    return 2 if last < first else 0


def remove_alpha_band(values: np.ndarray, extra_band: str | None) -> np.ndarray:
    """Remove the alpha band from `values` [H, W, C], if C is 2 or 4 and `extra_band` is not "data".

    Raises:
        ValueError: `extra_band` is None, and the last band is not fully opaque.
    """
    if values.shape[2] not in (2, 4) or extra_band == "data":
        return values
    opaque_value = 255 if values.max() > 1 else 1
    opaque_value = 65535 if values.max() > 255 else opaque_value
    if (values[..., -1] == opaque_value).all():
        return values[..., :-1]
    if extra_band is None:
        raise ValueError(
            "its last band may be transparency or a measurement, such as near-infrared. "
            "Set data.extra_band=alpha or data.extra_band=data"
        )
    if values.dtype != np.uint8:
        values = np.rint(values * (255 / opaque_value)).astype(np.uint8)
    return _to_opaque_array(Image.fromarray(values))


def get_value_kind(values: np.ndarray) -> str:
    """Return the key of FULL_RANGES for the dtype of `values`."""
    if values.dtype == np.uint8:
        return "8-bit"
    return "float" if values.dtype.kind == "f" else "integer"


def to_8_bits(values: np.ndarray, ranges: Mapping[str, Sequence[float]]) -> np.ndarray:
    """Scale `values` to uint8, by the black and white values that `ranges` has for their kind.

    Raises:
        ValueError: A value is not finite, or `ranges` lacks the kind and the values do not suit its
            full range.
    """
    kind = get_value_kind(values)
    black, white = ranges.get(kind, FULL_RANGES[kind])
    if (kind, black, white) == ("8-bit", 0, 255):
        return values
    low, high = values.min(), values.max()
    if not np.isfinite([low, high]).all():
        raise ValueError("it has values that are NaN or infinite")
    is_too_dark = kind == "integer" and 0 < high < white / 8
    if kind not in ranges and (is_too_dark or low < black or high > white):
        raise ValueError(
            f"its values go from {low:g} to {high:g}, and the model was not trained on such "
            f"images. Scale them to fill {black}..{white}, or save them with 8 bits"
        )
    values = values.astype(np.result_type(values, np.float32))
    return np.rint((values - black) * (255 / (white - black))).clip(0, 255).astype(np.uint8)


def to_pixels(values: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Scale and resize `values` [H, W, C] to uint8 [C, H, W].

    Raises:
        ValueError: The band count or the value range does not match `preprocessing`.
    """
    channels, height, width = preprocessing.shape
    values = to_8_bits(values, preprocessing.ranges)
    band_count = values.shape[2]
    if band_count != channels and not {band_count, channels} <= {1, 3}:
        raise ValueError(f"it has {band_count} band(s), where {channels} are needed")
    if values.shape == (height, width, channels):
        return values.transpose(2, 0, 1)
    planes = [values] if band_count == 3 else list(values.transpose(2, 0, 1))
    images = [
        _resize_image(Image.fromarray(plane), (width, height), preprocessing.resize)
        for plane in planes
    ]
    if channels not in (1, 3):
        return np.array(images)
    # Convert to grayscale last, since training selects it only after resizing all its images.
    pixels = np.asarray(images[0].convert("L" if channels == 1 else "RGB"))
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _resize_image(image: Image.Image, size: tuple[int, int], resize: str) -> Image.Image:
    """Resize `image` to `size` (width, height). Padding has the mean color; a crop is centered."""
    if resize == "crop":
        return ImageOps.fit(image, size, Image.Resampling.BILINEAR)
    if resize == "stretch":
        return image.resize(size, Image.Resampling.BILINEAR)
    scale = min(size[0] / image.width, size[1] / image.height)
    width, height = (max(round(side * scale), 1) for side in image.size)
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    canvas = image.resize((1, 1), Image.Resampling.BOX).resize(size, Image.Resampling.NEAREST)
    canvas.paste(image, ((size[0] - width) // 2, (size[1] - height) // 2))
    return canvas
