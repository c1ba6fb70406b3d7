"""A result table as LaTeX for a paper. It needs the package booktabs."""

import re
import statistics
from collections.abc import Iterable

from pipeline.sweeps.ranking import get_metric_sign
from pipeline.terminal.result_tables import Cell, Column, ResultTable, ScoreCell, format_cell

LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # after the \\ that ends a row, LaTeX would parse [ and * as its options
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "ε": r"$\epsilon$",
    "∞": r"$_\infty$",  # as in L∞
}
PERCENTAGE_METRICS = (
    *("accuracy", "label_accuracy", "balanced_accuracy", "auc", "f1"),
    *("sensitivity", "specificity", "calibration_error"),
)
TITLE_WORDS = {
    **{word: word.upper() for word in ("auc", "f1", "fgsm", "pgd", "jpeg")},
    "val": "validation",
    "gaussian": "Gaussian",
}


def render_latex(table: ResultTable) -> str:
    """Render `table` as a `tabular`, followed by its notes as a paragraph."""
    columns = [column for column in table.columns if column.in_latex]
    alignment = "".join("l" if isinstance(column.cells[0], str) else "r" for column in columns)
    cells_by_column = [_format_column(column, table.mixes_losses) for column in columns]
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    lines += [_join_cells(_escape_text(_format_title(column)) for column in columns), r"\midrule"]
    lines += map(_join_cells, zip(*cells_by_column, strict=True))
    lines += [r"\bottomrule", r"\end{tabular}"]
    if table.notes:
        lines += [r"\par\smallskip{\footnotesize", *map(_escape_text, table.notes), r"\par}"]
    return "\n".join(lines)


def _escape_text(text: str) -> str:
    escaped = "".join(LATEX_ESCAPES.get(character, character) for character in text)
    return re.sub("-(?=-)", "-{}", escaped)  # "--" would become a dash


def _join_cells(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _is_percentage(column: Column) -> bool:
    return column.metric.partition("/")[2] in PERCENTAGE_METRICS


def _format_title(column: Column) -> str:
    """Format the heading `pgd/balanced_accuracy` as `PGD balanced accuracy (%)`."""
    title = re.sub("[/_]", " ", column.title or column.heading)
    title = re.sub(r"\w+", lambda word: TITLE_WORDS.get(word[0], word[0]), title)
    if column.title:
        return title
    return title[:1].upper() + title[1:] + (" (%)" if _is_percentage(column) else "")


def _format_column(column: Column, mixes_losses: bool) -> list[str]:
    """Format the cells of `column`. The best means are bold, if there is a comparison."""
    scale, digit_count = (100, 2) if _is_percentage(column) else (1, 4)
    sign = -1 if column.metric.endswith("calibration_error") else get_metric_sign(column.metric)
    means = {
        index: round(scale * statistics.fmean(cell.values), digit_count)
        for index, cell in enumerate(column.cells)
        if isinstance(cell, ScoreCell) and cell.values
    }
    is_comparable = len(means) > 1 and not (mixes_losses and column.metric.endswith("loss"))
    best_mean = sign * max(sign * mean for mean in means.values()) if is_comparable else None

    def format_latex_cell(index: int, cell: Cell) -> str:
        if isinstance(cell, str):
            return _escape_text(format_cell(cell))
        if not isinstance(cell, ScoreCell):
            if cell.value is not None and column.metric:  # a difference of scores
                return f"${scale * cell.value:+.{digit_count}f}$"
            return re.sub(r"(.+)e-0*(\d+)", r"$\1 \\times 10^{-\2}$", format_cell(cell))
        if not cell.values:
            return ""
        text = f"{means[index]:.{digit_count}f}"
        if means[index] == best_mean:
            text = rf"\textbf{{{text}}}"
        if len(cell.values) > 1:
            text += rf" $\pm$ {scale * statistics.stdev(cell.values):.{digit_count}f}"
        return text

    return [format_latex_cell(index, cell) for index, cell in enumerate(column.cells)]
