"""The content and legibility of figures, from scripted trials and untrained models."""

import math
from itertools import combinations, product

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text
from test_visualization import page  # noqa: F401 (a fixture)

from capsnet import CapsNetModule
from capsnet.serving.predictor import Predictor
from pipeline.config.schema import Data, Sweep
from pipeline.data.load import load_dataset
from pipeline.journal.records import Trial
from pipeline.sweeps.analysis import estimate_importance
from pipeline.sweeps.ranking import build_leaderboard_rows
from pipeline.training.messages import Epoch
from pipeline.visualization import capsules, curves, mistakes, style, sweep_plots
from pipeline.visualization.explorer import render_explorer
from pipeline.visualization.samples import collect_samples

ROUTINGS = ["dynamic", "attention", "inverted", "self", "em", "variational"]
SCALES = [1, 30, 300]
LEARNING_RATES = [0.005, 0.015, 0.045]
SWEEP = Sweep(
    search="grid",
    scheduler="none",
    space={
        "model.kind": {"choice": ["capsnet", "cnn"]},
        "model.routing": {"choice": ROUTINGS},
        "model.routing_scale": {"choice": SCALES},
        "optim.lr": {"choice": LEARNING_RATES},
    },
)
CNN_SCORE = 0.5
PANE_WIDTH_PIXELS = 900
LONG_NAME = (
    "Chest radiograph of an adult patient in the frontal view, taken at the bedside with a "
    "portable unit, {} lobe opacity, confirmed by a second reading and by computed tomography "
    "within thirty days of the first admission"
)


def build_routing_rows(inactive_routing="dynamic", inactive_scale=1):
    """Return the 27 rows of a sweep like `routings`. The scale has no effect on the scores."""
    models = [("capsnet", "dynamic", scale, ()) for scale in SCALES]
    models += [("capsnet", name, inactive_scale, ("model.routing_scale",)) for name in ROUTINGS[1:]]
    models += [("cnn", inactive_routing, inactive_scale, ("model.routing", "model.routing_scale"))]
    trials = []
    for number, ((kind, routing, scale, idle), lr) in enumerate(product(models, LEARNING_RATES)):
        score = CNN_SCORE if kind == "cnn" else 0.9 - 0.01 * ROUTINGS.index(routing) + lr
        epoch = Epoch(1, 0, {"val/accuracy": score, "val/margin_loss": 1 - score})
        params = dict(zip(SWEEP.space, (kind, routing, scale, lr), strict=True))
        fields = {"data": {}, "started": 0, "outcome": "finished", "epochs": (epoch,)}
        trials.append(Trial(number=number, params=params, idle=idle, **fields))
    return build_leaderboard_rows(trials, SWEEP)


def build_samples(class_names, height=20, width=20):
    """Return the outputs of an untrained model on random images of `height` by `width` pixels."""
    image_count = 20 * len(class_names)
    pixels = np.random.RandomState(0).randint(256, size=(image_count, height, width), dtype="uint8")
    labels = np.arange(image_count) % len(class_names)
    path = f"{len(class_names)}-{height}-{width}.npz"
    np.savez(path, images=pixels, labels=labels, classes=class_names)
    module = CapsNetModule(
        (1, height, width), class_names, {"conv_channels": 8, "primary_types": 2}
    )
    checkpoint = {"hyper_parameters": module.hparams, "state_dict": module.state_dict()}
    module.on_save_checkpoint(checkpoint)
    dataset = load_dataset(Data(name="folder", path=path, image_size=(height, width)))
    return collect_samples(Predictor(checkpoint), dataset)


@pytest.fixture(autouse=True)
def _figure_style():
    with matplotlib.rc_context(style.RC_PARAMS):
        yield


@pytest.mark.parametrize(
    ("key", "point_count"), [("model.kind", 27), ("model.routing", 24), ("model.routing_scale", 9)]
)
def test_point_is_absent_from_plots_of_its_inactive_settings(key, point_count):
    rows = build_routing_rows()
    (axes,) = sweep_plots.plot_score_by_setting(rows, SWEEP, key).axes
    scores = [line.get_ydata()[0] for line in axes.lines]
    assert len(scores) == point_count
    assert (CNN_SCORE in scores) == (key == "model.kind")

    (axes,) = sweep_plots.plot_parallel_coordinates(rows, SWEEP).axes
    axis_index = list(SWEEP.space).index(key)
    # matplotlib interrupts a line at NaN, so that it does not cross the axis.
    coordinates = [line.get_xdata()[axis_index] for line in axes.lines[: len(rows)]]
    assert sum(map(math.isfinite, coordinates)) == point_count


@pytest.mark.slow
def test_importance_ignores_values_of_inactive_settings(monkeypatch):
    monkeypatch.setattr("pipeline.sweeps.analysis.TREE_COUNT", 5)
    fractions = estimate_importance(build_routing_rows(), SWEEP)
    assert fractions == estimate_importance(build_routing_rows("em", 300), SWEEP)
    assert fractions["model.kind"] > 0.9
    assert fractions["model.routing_scale"] < 0.01


def test_importance_omits_setting_that_no_point_has(monkeypatch):
    monkeypatch.setattr("pipeline.sweeps.analysis.TREE_COUNT", 5)
    rows = [row for row in build_routing_rows() if row.trials[0].idle]
    assert set(estimate_importance(rows, SWEEP)) == {"model.kind", "model.routing", "optim.lr"}


@pytest.mark.parametrize("width", [13, 22, 40])
def test_shortened_labels_show_where_names_differ(width):
    words = ["upper", "lower", "middle"]
    labels = style.format_labels([LONG_NAME.format(word) for word in words], width)
    for word, label in zip(words, labels, strict=True):
        assert word in label and label.count("\n") < style.MAX_LABEL_LINES


def test_labels_are_distinct_if_no_single_line_distinguishes_names():
    names = [LONG_NAME.format(f"{a} {'x ' * 30}{b}") for a, b in product("ab", repeat=2)]
    names += ["cat", "cat "]
    assert len(set(style.format_labels(names))) == len(names)


@pytest.mark.parametrize(
    "plot",
    [
        mistakes.plot_confusion,
        mistakes.plot_worst_mistakes,
        curves.plot_roc,
        curves.plot_precision_recall,
        capsules.plot_couplings,
    ],
)
def test_figure_distinguishes_names_that_differ_in_the_middle(plot):
    figure = plot(build_samples([LONG_NAME.format(word) for word in ("lower", "upper", "middle")]))
    text = " ".join(artist.get_text() for artist in figure.findobj(Text))
    assert "lower" in text and "upper" in text


def draw_figure(figure):
    """Compute the layout of `figure` at the scale of MLflow's artifact pane."""
    figure.set_dpi(PANE_WIDTH_PIXELS / figure.get_figwidth())
    FigureCanvasAgg(figure).draw()


def test_six_routing_names_do_not_overlap():
    rows = build_routing_rows()
    for figure in (
        sweep_plots.plot_score_by_setting(rows, SWEEP, "model.routing"),
        sweep_plots.plot_parallel_coordinates(rows, SWEEP),
    ):
        draw_figure(figure)
        texts = [*figure.axes[0].texts, *figure.axes[0].get_xticklabels()]
        assert {text.get_text() for text in texts} >= set(ROUTINGS)
        for first, second in combinations(texts, 2):
            assert not first.get_window_extent().overlaps(second.get_window_extent())


@pytest.mark.slow
@pytest.mark.parametrize(("height", "width"), [(20, 160), (120, 20)])
def test_perturbations_of_oblong_images_are_legible(height, width):
    figure = capsules.plot_perturbations(build_samples(["a", "b"], height, width))
    draw_figure(figure)
    axes = figure.axes[0]
    assert axes.get_window_extent().height / len(axes.get_yticks()) >= 20
    assert figure.get_figheight() < 13
    for first, second in combinations(axes.get_xticklabels(), 2):
        assert not first.get_window_extent().overlaps(second.get_window_extent())


def test_coupling_maps_of_oblong_images_are_legible():
    figure = capsules.plot_couplings(build_samples(["a", "b"], 20, 160))
    draw_figure(figure)
    assert figure.axes[1].get_window_extent().height >= 20


def test_tied_points_of_the_pareto_front_share_one_label():
    (axes,) = sweep_plots.plot_score_by_cost(build_routing_rows(), "seconds").axes
    assert [text.get_text() for text in axes.texts] == ["#2 #5 #8"]


@pytest.mark.parametrize(
    "plot", [capsules.plot_filters, capsules.plot_couplings, mistakes.plot_worst_mistakes]
)
def test_text_is_legible_in_mlflow_artifact_pane(plot, monkeypatch):
    monkeypatch.setattr(mistakes, "MAX_MISTAKES", 2)
    figure = plot(build_samples([LONG_NAME.format(index) for index in range(10)]))
    min_points = min(text.get_fontsize() for text in figure.findobj(Text) if text.get_text())
    assert min_points / 72 * PANE_WIDTH_PIXELS / figure.get_figwidth() >= 11


@pytest.mark.slow
def test_explorer_couplings_are_legible_on_a_phone(page, tmp_path):  # noqa: F811
    names = [f"automobile {index}" for index in range(10)]
    (tmp_path / "explorer.html").write_bytes(render_explorer(build_samples(names)))
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "explorer.html").as_uri())
    couplings = page.locator("#couplings")
    for name in names:
        assert couplings.get_by_text(name).bounding_box()["height"] < 30  # one line
    boxes = [canvas.bounding_box() for canvas in couplings.locator("canvas").all()]
    assert len(boxes) == 30
    assert all(box["width"] >= 60 and box["x"] + box["width"] <= 390 for box in boxes)
