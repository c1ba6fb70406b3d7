"""Scaled-down versions of the paper's experiments, and their CNN baseline."""

import pytest
from harness import TINY_OVERRIDES, start_capsnet, write_idx

import pipeline

pytestmark = pytest.mark.slow


def test_evaluate_all_matches_evaluate_on_the_robustness_sweep(store, tmp_path):
    write_idx(tmp_path / "downloads/MNIST/raw")
    settings = [
        *TINY_OVERRIDES,
        "train.epochs=2",
        "sweep.repeats=2",
        "model.cnn_hidden=16",
        "data.limit=100",
    ]
    with start_capsnet("sweep", "robustness", *settings, "--json") as run:
        results = run.wait_for_exit().json
    pipeline.train("robustness", [*TINY_OVERRIDES, "train.epochs=1"])  # newer, but not a sweep
    points = pipeline.evaluate_all("robustness", ["data.name=affine-mnist"])
    assert [point.params["model.kind"] for point in points] == [
        trial["params"]["model.kind"] for trial in results["trials"][::2]
    ]
    (baseline,) = (point for point in points if point.params["model.kind"] == "cnn")
    for run_id, accuracy in zip(baseline.run_ids, baseline.metrics["test/accuracy"], strict=True):
        evaluation = pipeline.evaluate(run_id, ["data.name=affine-mnist"])
        assert evaluation.metrics["test/accuracy"] == accuracy
    with start_capsnet("evaluate", results["sweep_id"], "--all", "data.name=affine-mnist") as run:
        assert baseline.format_metric("test/accuracy") in run.wait_for_exit().out
        assert "on affine-mnist" in run.err


@pytest.mark.parametrize(
    ("overrides", "expected_note"),
    [
        (["sweep.space.optim.lr={choice: [0.001, 0.002]}"], "only 2 points"),
        (["model.kind=cnn", "model.routing_iterations=1"], "routing_iterations has no effect"),
    ],
)
def test_plan_notes_ineffective_settings(store, overrides, expected_note):
    assert expected_note in pipeline.plan("digits", overrides, seeds=3)[-1]
    assert "Note" not in "".join(pipeline.plan("digits", seeds=3) + pipeline.plan("quickstart"))


def test_cnn_baseline_supports_figures_registration_and_export(store, tmp_path):
    settings = [
        *TINY_OVERRIDES,
        "model.kind=cnn",
        "model.stem=deep",
        "train.epochs=2",
        "pictures=true",
    ]
    run = pipeline.train("digits", [*settings, "optim.lr=0.01"])
    assert run.metrics["val/accuracy"] > 0.6 and run.metrics["val/reconstruction_loss"] == 0
    assert len(store.list_artifacts(run.run_id, "pictures")) == 6
    uri = pipeline.register(name="cnn").model_uri
    pipeline.export(uri, tmp_path / "cnn.onnx")
    with pytest.raises(pipeline.InputError, match="no capsules"):
        pipeline.explore(uri)
    with pytest.raises(ValueError, match="no decoder"):
        pipeline.load(uri).predict([], reconstructions=True)
