"""Progress messages, spinners and bars. They go to stderr, so that stdout holds only results."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import TypeVar

from rich.console import Console
from rich.live import Live
from rich.progress import Progress
from rich.spinner import Spinner

from pipeline.environment import redact_secrets

T = TypeVar("T")

# Markup is off, so that a name such as "[red]" is printed literally.
console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def supports_live_display() -> bool:
    """Return whether output can be redrawn, as in a terminal or a notebook."""
    return console.is_interactive or console.is_jupyter


def print_message(text: str, style: str | None = None) -> None:
    """Print `text` to stderr in the Rich `style`, with secrets redacted."""
    console.print(redact_secrets(text), style=style, soft_wrap=True)


@cache
def print_notice_once(notice: str) -> None:
    """Print `notice` in yellow, unless the current command has printed it already."""
    print_message(notice, "yellow")


@contextmanager
def show_spinner(text: str) -> Iterator[None]:
    """Show a spinner labeled `text` during the block, if stderr is a terminal."""
    if not console.is_interactive:
        yield
        return
    spinner = Spinner("dots", console.render_str(text))
    with Live(spinner, console=console, transient=True, redirect_stdout=False):
        yield


def show_import_spinner() -> AbstractContextManager[None]:
    """Show a spinner while the block imports torch, MLflow or another slow library."""
    return show_spinner("Loading the libraries")


def track_progress(items: Iterable[T], text: str, total: int | None) -> Iterator[T]:
    """Yield `items`, with a progress bar labeled `text` if stderr is a terminal.

    `total` is the number of items, or None if it is unknown.
    """
    progress = Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_interactive
    )
    with progress:
        yield from progress.track(items, total, description=text)
