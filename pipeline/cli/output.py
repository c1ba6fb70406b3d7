"""Print results to stdout, and hints to stderr."""

import json
import sys
from typing import TYPE_CHECKING, Any

from rich.console import Console

from pipeline.console import print_message
from pipeline.evaluation.perturbations import Names, split_names
from pipeline.files import write_csv

if TYPE_CHECKING:
    from pipeline.terminal.result_tables import ResultTable

stdout_console = Console(
    markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200
)


def print_json(value: Any) -> None:
    """Print `value` as one line of JSON."""
    print(json.dumps(value))


def print_result_table(table: "ResultTable", as_csv: bool, as_latex: bool, columns: Names) -> None:
    """Print the `columns` of `table` as CSV, as LaTeX, or by default as a terminal table."""
    from pipeline.terminal import latex, result_tables

    try:
        if columns:
            table = result_tables.select_columns(table, split_names(columns))
    finally:  # scoring may have taken hours, so an unknown column still prints the default ones
        if as_csv:
            write_csv(result_tables.iter_csv_rows(table), sys.stdout)
        elif as_latex:
            print(latex.render_latex(table))
        else:
            stdout_console.print(result_tables.render_rich_table(table))


def print_next_commands(*commands: str) -> None:
    """Suggest `commands` as the user's next steps."""
    print_message("Next: " + "\n      ".join(commands), "dim")
