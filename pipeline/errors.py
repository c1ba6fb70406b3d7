"""User-facing errors, which the CLI prints without a traceback, and their formatting."""

from collections.abc import Iterable
from difflib import get_close_matches


class PipelineError(Exception):
    """A command failed. The message gives the cause."""

    exit_code = 1


class InputError(PipelineError):
    """An argument, a setting or the data is invalid. The message names the cause and the remedy."""

    exit_code = 2


class MachineError(PipelineError):
    """A node, its GPU or its storage failed, so a retry may succeed."""


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence with the closest match for `name`, or else with the `valid_names`."""
    candidates = list(valid_names)
    # The same key in another section is a closer match than any misspelling.
    leaf_key = name.rpartition(".")[2]
    same_leaf = [candidate for candidate in candidates if candidate.rpartition(".")[2] == leaf_key]
    matches = get_close_matches(name, same_leaf or candidates, 1, cutoff=0 if same_leaf else 0.6)
    if matches:
        return f"Did you mean {matches[0]}?"
    return f"Choose from: {format_items(candidates, 20)}."


def format_items(items: Iterable[object], max_count: int = 5) -> str:
    """Return the first `max_count` of `items` in quotes, and the number of omitted ones."""
    quoted_items = [repr(str(item)) for item in items]
    omitted_count = len(quoted_items) - max_count
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(quoted_items[:max_count]) + suffix
