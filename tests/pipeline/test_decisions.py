"""Thresholds, curves and heat maps of a binary model whose classes differ in one patch."""

import csv
import io
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import onnxruntime
import pytest
import torch
from harness import (
    TINY_OVERRIDES,
    connect_to_mlflow,
    save_image,
    set_environment_variables,
    start_capsnet,
    write_shapes,
)
from PIL import Image
from tiny_backbones import save_backbone

import pipeline
from pipeline import InputError
from pipeline.evaluation.model_data import load_own_dataset
from pipeline.inference.inputs import Inputs
from pipeline.visualization.samples import collect_samples

IMAGE_SIDE, PATCH_SIDE = 24, 4
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("decisions")]


def draw_scan(rng, patch_position=None):
    """Return noise with a dark distractor and, at `patch_position`, a bright patch."""
    image = rng.randint(100, 120, (IMAGE_SIDE, IMAGE_SIDE)).astype(np.uint8)
    for corner, value in (rng.randint(IMAGE_SIDE - PATCH_SIDE, size=2), 0), (patch_position, 255):
        if corner is not None:
            image[corner[0] : corner[0] + PATCH_SIDE, corner[1] : corner[1] + PATCH_SIDE] = value
    return image


@pytest.fixture(scope="module")
def trained(tmp_path_factory, empty_store):
    """20% of the positive images have no patch, so 95% sensitivity requires a threshold."""
    directory = tmp_path_factory.mktemp("decisions")
    rng = np.random.RandomState(0)
    shutil.copy(empty_store, directory)
    for index in range(700):
        has_patch = index % 2 and index % 5
        patch_position = rng.randint(IMAGE_SIDE - PATCH_SIDE, size=2) if has_patch else None
        label = "ill" if index % 2 else "well"
        save_image(draw_scan(rng, patch_position), directory / f"scans/{label}/{index}.png")
    settings = [
        *TINY_OVERRIDES,
        f"data.path={directory}/scans",
        "model.deep_strides=[2,2]",
        "data.validation=0.3",
    ]
    settings += ["train.epochs=8", "train.batch_size=16", "model.decoder=none", "pictures=true"]
    with set_environment_variables(CAPSNET_HOME=directory):
        run = pipeline.train("folder", [*settings, "train.sensitivity=0.95", "train.positive=ill"])
    return SimpleNamespace(home=directory, run=run, model=run.model_uri, settings=settings)


@pytest.fixture(autouse=True)
def use_trained_home(trained, home, monkeypatch):
    monkeypatch.setenv("CAPSNET_HOME", str(trained.home))


def test_threshold_and_probabilities_match_across_api_cli_pyfunc_and_onnx(trained, monkeypatch):
    evaluation = pipeline.evaluate(trained.model)
    metrics = evaluation.metrics
    threshold = metrics["test/threshold"]
    expected = np.array([image.probabilities for image in evaluation.images])
    labels = np.where(expected[:, 0] >= threshold, "ill", "well").tolist()
    positives = [image for image in evaluation.images if image.truth == "ill"]
    argmax_sensitivity = np.mean([image.scores[0] > image.scores[1] for image in positives])
    assert evaluation.positive == "ill" and argmax_sensitivity < 0.85 < metrics["test/sensitivity"]
    assert metrics["test/sensitivity_low"] < 0.95 and metrics["test/calibration_error"] < 0.12
    assert metrics["test/auc"] > 0.8
    assert [image.prediction for image in evaluation.images] == labels

    files = [image.path for image in evaluation.images]
    Path("list.csv").write_text("\n".join(["path", *files]))
    output = start_capsnet("predict", trained.model, "list.csv", "--csv").wait_for_exit().out
    rows = list(csv.DictReader(io.StringIO(output)))
    assert [row["label"] for row in rows] == labels
    rule = f"'ill' from a probability of {threshold:.4g}"
    assert rows[0]["decision_rule"] == evaluation.decision_rule == rule
    pixels = np.stack([np.asarray(Image.open(file))[None] / np.float32(255) for file in files])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", connect_to_mlflow().tracking_uri)
    pyfunc_model = mlflow.pyfunc.load_model(trained.model)
    response = pyfunc_model.predict(pixels)
    assert response["label"].tolist() == labels and response["decision_rule"][0] == rule
    pipeline.export(trained.model, "m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    for actual in (
        [[float(row[f"probability/{name}"]) for name in evaluation.classes] for row in rows],
        response["probabilities"],
        session.run(["probabilities"], {"images": pixels})[0],
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    onnx_metadata = {
        k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()
    }
    for metadata in onnx_metadata, pyfunc_model.metadata.metadata:
        assert (metadata["threshold"], metadata["positive_class"]) == (threshold, "ill")


def test_run_logs_curves_and_misclassified_images(trained):
    run_id = trained.run.run_id
    figure_names = {
        Path(file.path).stem for file in connect_to_mlflow().list_artifacts(run_id, "pictures")
    }
    assert {"roc", "precision-recall", "reliability"} <= figure_names
    with Path(connect_to_mlflow().download_artifacts(run_id, "mistakes.csv", ".")).open() as file:
        misclassified = {row["path"]: row["prediction"] for row in csv.DictReader(file)}
    images = pipeline.describe_data("folder", trained.settings).images
    true_labels = {image.path: image.label for image in images if image.split == "val"}
    predictions = pipeline.predict(run_id, *true_labels)
    error_rate = len(misclassified) / len(true_labels)
    assert trained.run.metrics["val/accuracy"] == pytest.approx(1 - error_rate)
    expected = {p.path: p.label for p in predictions if p.label != true_labels[p.path]}
    assert misclassified and misclassified == expected


def test_heat_map_peaks_on_the_discriminative_patch(trained):
    rng = np.random.RandomState(1)
    patch_positions = [(0, 0), (3, 17), (10, 9), (19, 4), (15, 18)]
    # The images are larger than the network's input, and not square.
    for index, patch_position in enumerate(patch_positions):
        save_image(
            draw_scan(rng, patch_position).repeat(5, 0).repeat(10, 1), f"new/{index}/scan.png"
        )
    explanations = (
        start_capsnet("explain", trained.model, "new", "-o", "new", "--json").wait_for_exit().json
    )
    for explanation, patch_position in zip(explanations, patch_positions, strict=True):
        assert explanation["label"] == "ill"
        assert explanation["file"] == f"{explanation['path']}.heat.png"
        rendering = np.asarray(Image.open(explanation["file"])).astype(int)
        assert rendering.shape[1] == 2 * rendering.shape[0]
        for heat_map in np.array(explanation["heat"]), rendering[..., 0] - rendering[..., 2]:
            peak_index = np.array(np.unravel_index(heat_map.argmax(), heat_map.shape))
            peak = (peak_index + 0.5) * IMAGE_SIDE / heat_map.shape
            assert np.abs(peak - patch_position - PATCH_SIDE / 2).max() <= PATCH_SIDE / 2 + 1
    negative_explanations = pipeline.explain(trained.model, "new", label="well", cells=4)
    assert len(negative_explanations) == len(patch_positions)
    assert negative_explanations[0].heat[0][0] == 0
    with pytest.raises(InputError, match="Did you mean well"):
        pipeline.explain(trained.model, "new", label="Well")


def test_transformer_sample_has_scores_only_and_heat_map_omits_padding(tmp_path):
    settings = {
        "data.path": write_shapes("shapes"),
        "model.backbone": save_backbone(tmp_path, "vit"),
    }
    settings |= {"data.resize": "pad", "train.precision": "fp32", "train.epochs": 1}
    run = pipeline.train("photos", settings | {"data.augment": None, "pictures": False})
    model = pipeline.load(run.run_id)
    samples = collect_samples(model, load_own_dataset(model))
    assert not len(samples.capsules)
    images = samples.load_images(torch.arange(len(samples.truth)))
    np.testing.assert_allclose(samples.lengths, model.predict(images)["scores"], atol=1e-3)
    save_image(draw_scan(np.random.RandomState(0), (2, 2))[:12], "wide.png")
    (explanation,) = pipeline.explain(run.run_id, "wide.png")
    assert Image.open(explanation.file).size == (448, 224)


@pytest.mark.parametrize(
    "text",
    [
        'path\nb/2.png\n"a, 1.png"\nb/2.png\n',
        '\ufeffb\\2.png\r\n"a, 1.png"\r\n\r\nb/2.png',
        "Patients of May;\nFile name;age\n b/2.png ;3\na, 1.png;4\nb/2.png;\n;\n",
        'image_id,label\n2,\n"a, 1",x\n2,x\n',
    ],
)
def test_path_table_preserves_row_order_and_duplicates(text):
    for name in "a, 1.png", "b/2.png":
        save_image(np.zeros((2, 2), np.uint8), Path("data", name))
    Path("data/new.CSV").write_bytes(text.encode())
    paths = [row.image.relative_to(Path.cwd()) for row in Inputs(["data/new.CSV"])]
    assert list(map(str, paths)) == ["data/b/2.png", "data/a, 1.png", "data/b/2.png"]
    Path("data/b/2.png").unlink()
    missing_row, valid_row, _ = Inputs(["data/new.CSV"])
    assert "there is no file" in str(missing_row.image) and valid_row.image.is_file()


@pytest.mark.parametrize(
    ("stored_name", "table_name"), [("\u00fc", "u\u0308"), ("u\u0308", "\u00fc")]
)
def test_table_paths_match_across_unicode_normalization_forms(stored_name, table_name):
    for directory in stored_name, "other":
        save_image(np.zeros((2, 2), np.uint8), Path(directory, f"{stored_name}.png"))
    Path("new.csv").write_bytes(f"path\n{table_name}/{table_name}.png".encode())
    (row,) = Inputs(["new.csv"])
    assert row.image.samefile(f"{stored_name}/{stored_name}.png")


def test_plan_validates_sensitivity_and_positive_class(trained):
    def describe_plan(*overrides):
        return "\n".join(pipeline.plan("folder", [*trained.settings, *overrides], search=False))

    count = pipeline.describe_data("folder", trained.settings).counts["val"]["well"]
    description = describe_plan("train.sensitivity=0.999")
    assert "99.9% of 'well'" in description and f"only {count / (count + 1):.1%}" in description
    with pytest.raises(InputError, match="cannot be 'yes'"):
        describe_plan("train.positive=yes")
    with pytest.raises(InputError, match="not for 3 classes"):
        describe_plan("train.sensitivity=0.9", f"data.path={write_shapes('three')}")
