"""The LaTeX tables of `evaluate --all` and `compare`."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from pipeline.config.load import load_config
from pipeline.evaluation.results import PointScores
from pipeline.journal.records import Trial
from pipeline.sweeps.comparison import (
    ComparisonEntry,
    ScoredRun,
    compare_entries,
    get_loss_settings,
)
from pipeline.sweeps.ranking import LeaderboardRow
from pipeline.terminal.latex import render_latex
from pipeline.terminal.result_tables import select_columns, tabulate_comparison, tabulate_points
from pipeline.training.messages import Epoch

SPECIAL_TEXT = r"[a]*\input{x} 5% & a_b #1 $x^2$ ~ <|> -- !`"
PERTURBATIONS = {"pgd": "PGD at L∞ radius ε = 8/255, 20 steps"}


def create_point(routing, accuracies, attacked_accuracies, losses, loss_name="margin"):
    metrics = {"val/accuracy": accuracies, "test/accuracy": accuracies, "test/loss": losses}
    metrics |= {"pgd/accuracy": attacked_accuracies, "test/images": [100, 100]}
    params, cost = {"model.routing": routing}, {"parameters": 12345}
    loss = {"name": loss_name}
    return PointScores(params, ["a", "b"], metrics, "finished", cost, loss, PERTURBATIONS)


POINTS = [
    create_point("dynamic", [0.99, 0.98], [0.1, 0.2], [0.3, 0.3]),
    create_point(None, [0.97, 0.95], [0.5, 0.4], [0.1, 0.2]),
]


def render_columns(points, headings):
    return render_latex(select_columns(tabulate_points(points), headings))


def test_default_table_has_percentages_with_the_best_in_bold():
    assert render_latex(tabulate_points(POINTS)).splitlines() == [
        r"\begin{tabular}{lrrr}",
        r"\toprule",
        r"Routing & Test accuracy (\%) & PGD accuracy (\%) & Parameters \\",
        r"\midrule",
        r"dynamic & \textbf{98.50} $\pm$ 0.71 & 15.00 $\pm$ 7.07 & 12,345 \\",
        r"– & 96.00 $\pm$ 1.41 & \textbf{45.00} $\pm$ 7.07 & 12,345 \\",
        r"\bottomrule",
        r"\end{tabular}",
        r"\par\smallskip{\footnotesize",
        r"Mean $\pm$ standard deviation over 2 runs.",
        r"Perturbations: PGD at L$_\infty$ radius $\epsilon$ = 8/255, 20 steps.",
        r"\par}",
    ]


def test_lowest_loss_is_bold_unless_the_losses_differ():
    assert r"\textbf{0.1500} $\pm$ 0.0707 & – \\" in render_columns(
        POINTS, ["test/loss", "routing"]
    )
    table = render_columns([*POINTS, replace(POINTS[0], loss={"name": "spread"})], ["test/loss"])
    assert "textbf" not in table
    assert "differ in their training loss: margin in rows 1, 2; spread in row 3." in table


def test_ties_are_bold_and_a_point_without_scores_is_empty():
    unscored_point = replace(POINTS[1], metrics={"val/accuracy": [0.5]})
    table = render_columns([POINTS[0], POINTS[0], unscored_point], ["routing", "pgd/accuracy"])
    assert table.count(r"\textbf{15.00}") == 2 and r"– &  \\" in table


def test_loss_note_follows_derived_defaults_and_added_losses():
    config = load_config("digits", [])
    points = []
    for params, metrics in [
        ({"loss.absent_weight": 0.25}, {"train/loss": 1, "train/entropy_loss": 0}),
        ({"model.decoder": "none"}, {"train/entropy_loss": 0.1, "train/max_coupling": 1}),
        ({"model.kind": "cnn"}, {}),
    ]:
        trial = Trial(number=0, params=params, data={}, started=0)
        row = LeaderboardRow([trial], [Epoch(1, 0, metrics)], "val/accuracy")
        points.append(replace(POINTS[0], loss=get_loss_settings(config, row)))
    assert tabulate_points(points).notes[-1] == (
        "The rows differ in their training loss: margin + reconstruction (absent_weight=0.25) in "
        "row 1; margin + entropy loss (absent_weight=0.5) in row 2; cross entropy in row 3."
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_tables_with_special_characters_compile():
    entries = []
    for offset in 0, 0.1:
        scores = [0.5 + offset, 0.6 + offset * 1.0001, 0.7 + offset]
        runs = [ScoredRun(seed, None, "x", score) for seed, score in enumerate(scores)]
        loss = {"name": f"{SPECIAL_TEXT}{offset}"}
        entries.append(ComparisonEntry("a", "b", {"x": SPECIAL_TEXT}, runs, {}, loss=loss))
    comparison = tabulate_comparison(compare_entries(entries, "test/auc"), [SPECIAL_TEXT] * 2)
    comparison = select_columns(comparison, [column.heading for column in comparison.columns])
    body = "\n\n".join(map(render_latex, [comparison, tabulate_points(POINTS)]))
    assert r"$+10.00$ & $1.11 \times 10^{-9}$" in body
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}\begin{table}"
    Path("paper.tex").write_text(preamble + body + r"\end{table}\end{document}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout


def test_note_lists_differing_input_sizes_under_a_perturbation():
    runs = [ScoredRun(0, None, "images", 0.5)]
    entries = [
        ComparisonEntry(str(side), str(side), {}, runs, {}, image_shape=(1, side, side))
        for side in (28, 17)
    ]
    table = tabulate_comparison(compare_entries(entries, "pgd/accuracy", PERTURBATIONS))
    assert r"input sizes: 28$\times$28, 17$\times$17." in render_latex(table)
