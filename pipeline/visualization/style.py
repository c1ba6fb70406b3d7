"""The matplotlib style of all figures, and font selection for class names in any script."""

import io
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

TEXT_COLOR = "#1f2933"
MUTED_COLOR = "#9aa5b1"
PRIMARY_COLOR = "#0b69a3"
SECONDARY_COLOR = "#d9480f"
DEFAULT_FONT = "DejaVu Sans"
LABEL_WIDTH = 22  # characters per line
MAX_LABEL_LINES = 4
CHARACTER_WIDTH_INCHES = 0.07
MAX_FIGURE_INCHES = 8.5  # scaled to MLflow's 900 px artifact pane, 7 pt text is then 10 px high
RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # a "$" in a class name is a dollar sign
    "text.usetex": False,
    "font.size": 9,
    "pdf.fonttype": 42,  # TrueType, which publishers require
    "axes.titlesize": 9,
    "figure.titlesize": 11,
    "text.color": TEXT_COLOR,
    "axes.edgecolor": MUTED_COLOR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "image.interpolation": "nearest",
    "savefig.dpi": 150,
}


def render_figure(plot: Callable[[], Figure], file_format: str, texts: Sequence[str] = ()) -> bytes:
    """Call `plot` under this style, and return its figure as the content of a file.

    Args:
        plot: Creates the figure.
        file_format: "png", "svg" or "pdf".
        texts: Strings in the figure whose characters may need fallback fonts.
    """
    fonts = [DEFAULT_FONT]
    for character in sorted(set("".join(texts))):
        font = _find_font(character)
        if font and font not in fonts:
            fonts.append(font)
    buffer = io.BytesIO()
    with matplotlib.rc_context({**RC_PARAMS, "font.family": fonts}):
        plot().savefig(buffer, format=file_format, bbox_inches="tight")
    return buffer.getvalue()


def format_labels(names: Sequence[str], width: int = LABEL_WIDTH) -> list[str]:
    """Wrap `names` at `width` characters, into distinct labels of about MAX_LABEL_LINES lines.

    A name that no installed font can draw becomes `#INDEX`. Equal labels get that as a suffix.
    """
    wrapped_names = [textwrap.wrap(name, width) for name in names]
    labels = [
        "\n".join(_shorten_lines(lines, wrapped_names))
        if all(map(_find_font, name))
        else f"#{index}"
        for index, (name, lines) in enumerate(zip(names, wrapped_names, strict=True))
    ]
    counts = Counter(labels)
    return [
        f"{label} #{index}" if counts[label] > 1 else label for index, label in enumerate(labels)
    ]


def estimate_width_inches(texts: Iterable[str]) -> float:
    """Estimate the width of the longest line in `texts`."""
    return CHARACTER_WIDTH_INCHES * max(len(line) for text in texts for line in text.split("\n"))


def _shorten_lines(lines: list[str], wrapped_names: Sequence[list[str]]) -> list[str]:
    """Keep the first and last of `lines`, and two from where they diverge from `wrapped_names`."""
    if len(lines) <= MAX_LABEL_LINES:
        return lines
    start = 1
    for other_lines in wrapped_names:
        is_equal = [line == other for line, other in zip_longest(lines, other_lines)]
        if not all(is_equal):
            start = max(start, is_equal.index(False))
    start = min(start, len(lines) - 3)
    prefix = "…" if start > 1 else ""
    suffix = "…" if start < len(lines) - 3 else ""
    return [lines[0], prefix + lines[start], lines[start + 1] + suffix, lines[-1]]


@cache
def _find_font(character: str) -> str | None:
    """Return the name of an installed font that has `character`, preferably DEFAULT_FONT."""
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: font.name != DEFAULT_FONT)
    for font in fonts:
        is_placeholder = font.name.startswith("Last Resort")
        if not is_placeholder and font_manager.get_font(font.fname).get_char_index(ord(character)):
            return font.name
    return None
